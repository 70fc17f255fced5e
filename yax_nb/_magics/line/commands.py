"""The subcommands of `%yax`. Each takes a `Request` and calls one function. What it returns is the cell's value.

To add a command, write such a function and add it to `COMMANDS`. A new option goes into `OPTIONS`, and into the help
in `running.py`. Usage and completion are made from the two tables.

A command that also prints or displays something leaves that out if the line ends in `;` (`is_quiet`), unless it is the
only report of what was done.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from IPython.display import SVG, Image, display

from yax_nb._analyse.calls import matches
from yax_nb._analyse.compiled.collectives import collectives
from yax_nb._analyse.diff import diff
from yax_nb._analyse.fitting.fit import Search
from yax_nb._analyse.memory import memory
from yax_nb._analyse.nans.find_nan import find_nan
from yax_nb._analyse.profile import profile
from yax_nb._analyse.sweep.sweep import sweep
from yax_nb._analyse.values.capture import capture
from yax_nb._analyse.values.compare import compare
from yax_nb._analyse.values.stats import stats
from yax_nb._analyse.weight_table import tabulate
from yax_nb._errors import warn
from yax_nb._magics.following.pinned import Pinned
from yax_nb._magics.following.trace import trace
from yax_nb._magics.line.accuracy import layers_of, values_of_original, verdict
from yax_nb._magics.line.files import load_folder, save_folder
from yax_nb._magics.line.fitting import fit_summary, memory_summary, transfers_summary
from yax_nb._magics.line.grouped import group_current
from yax_nb._magics.line.request import Request
from yax_nb._magics.parsing.lines import Option, unquote, unquoted
from yax_nb._magics.parsing.namespace import Expression
from yax_nb._magics.parsing.replacements import RuleValue
from yax_nb._magics.progress import working
from yax_nb._query.advice.hints import no_match_hint, review, value_hint
from yax_nb._query.tables.table import table
from yax_nb._query.xpath import XPath, answer
from yax_nb._recipes.patch import patch
from yax_nb._tree.naming import ATTENTION_AXES
from yax_nb._tree.nodes import Mox
from yax_nb._tree.source import source
from yax_nb._views.export import export
from yax_nb._views.graph.convert import to_graphviz
from yax_nb._weights.choosing import chosen_weights

OPTIONS = {
    "-m": Option("NAME"),
    "-w": Option("WEIGHTS"),
    "--root": Option("XPATH"),
    "--depth": Option("N"),
    "--no-fold": Option(),
    "--grads": Option("FUNCTION", may_be_bare=True),
    "--functions": Option("DICT"),
    "--inputs": Option(),
    "--reduce": Option("FUNCTION"),
    "--max-steps": Option("N"),
    "--metric": Option("FUNCTION"),
    "--over": Option("AXES"),
    "--estimate": Option(),
    "--leaf": Option("NAMES"),
    "--format": Option("FORMAT"),
    "--names": Option("NAMES"),
    "--weights": Option("NAME"),
    "--rest": Option("WEIGHTS"),
    "--overwrite": Option(),
    "--to": Option("DICT"),
    "--tokens": Option("LIST"),
    "--peak": Option(),
    "--device": Option("CARD"),
}


def _trace(request: Request) -> Mox:
    traced = trace(request.line.rest, request.namespace, request.line.options.get("--weights"))
    request.session.make_current(traced, request.namespace)
    return traced.mox


def _use(request: Request) -> Mox:
    pinned = request.session.look_up(request.line.rest, request.namespace)
    request.session.make_current(replace(pinned, weights=request.line.options.get("-w")), request.namespace)
    return pinned.mox


def _group(request: Request) -> Mox:
    request.look()  # brings the trace up to date, and says which it is
    return group_current(request.line.rest, request.line.options.get("-m"), request.namespace, request.session)


def _query(request: Request) -> Any:
    xpath, mox = request.xpath(), request.mox()
    found = answer(xpath, mox)
    review(xpath, mox, missing_ok=found == ())
    if found == ():
        warn(f"`{xpath}` matches nothing. {no_match_hint(xpath, mox)}".strip())
    elif hint := value_hint(xpath):
        warn(hint)
    return table(xpath, mox, missing_ok=True) if isinstance(found, tuple) else found


def _tree(request: Request) -> Any:
    mox, text = request.mox(), unquote(request.line.rest)
    # The box finds more than a query does, such as a part of a name or a shape, and says itself what is wrong.
    is_query = text.startswith(("/", "(", "$", "{")) or type(request.namespace.names.get(text)) is XPath
    return request.viewer(mox, request.xpath() if is_query else text or None)


def _graph(request: Request) -> Any:
    return to_graphviz(request.mox(), request.highlight(), **request.picture_options())


def _export(request: Request) -> Any:
    path = export(request.mox(), request.file_name(), request.highlight(), **request.picture_options())
    picture = {".svg": SVG, ".png": Image}.get(path.suffix.lower())
    if picture and not request.line.is_quiet:
        display(picture(data=path.read_bytes()))
    return path


def _source(request: Request) -> Any:
    first, *others = matches(request.xpath(), request.mox())
    code = source(first)
    if any((node._function, node._location) != (first._function, first._location) for node in others):
        print(f"The first of {len(others) + 1:,} matches: {first.xpath}")
    return code


def _stats(request: Request) -> Any:
    grads, xpath, (mox, call) = request.grads(), request.xpath(), request.runnable()
    with working("compiling and running the model"):
        return stats(xpath, mox, grads=grads, max_steps=request.number("--max-steps"))(*call.args, **call.kwargs)


def _capture(request: Request) -> Any:
    grads, xpath, (mox, call) = request.grads(), request.xpath(), request.runnable()
    reduce, inputs = request.python("--reduce"), "--inputs" in request.line.options
    run = capture(xpath, mox, reduce=reduce, grads=grads, inputs=inputs, max_steps=request.number("--max-steps"))
    with working("compiling and running the model"):
        return run(*call.args, **call.kwargs)[1]


def _sweep(request: Request) -> Any:
    line, namespace = request.line, request.namespace
    arrow = next((at for at, _ in unquoted(line.rest) if line.rest.startswith("->", at)), len(line.rest))
    xpath, python = namespace.xpath(unquote(line.rest[:arrow].strip())), line.rest[arrow + 2 :].strip()
    if arrow < len(line.rest) and not python:
        raise line.mistake("The replacement is missing, as in `-> patch(0)`.", len(line.text))
    mox, call = request.runnable()
    if "--metric" not in line.options and any(output.value.shape for output in mox.outputs):
        raise line.mistake("The call returns no scalar, so say what to measure: `--metric=(lambda out: out.sum())`.")
    metric = request.python("--metric") if "--metric" in line.options else lambda output: output
    repl = RuleValue(Expression(python), namespace).value() if python else patch(0)
    # `--over` takes the name of an attention axis, or else Python.
    over = name if (name := line.options.get("--over") or "").lower() in ATTENTION_AXES else request.python("--over")
    rows = sweep(xpath, repl, mox, metric, over=over, estimate="--estimate" in line.options)(*call.args, **call.kwargs)
    if over is not None and not line.is_quiet:  # a click on the heat map draws that position in it
        _display_last(request.viewer(mox, rows), namespace.shell)
    return rows


def _compare(request: Request) -> Any:
    line, namespace, session = request.line, request.namespace, request.session
    # With nothing named, the line means the result of the last `%%yax`.
    if not {"-m", "--to"} & line.options.keys() and (name := session.name_of_last_result(namespace, has_weights=False)):
        line.options["-m"] = name
    subject, xpath = request.look(runs=True).subject, request.highlight()
    call = subject.arguments()
    with working("compiling and running both models"):
        reference = request.python("--to") if "--to" in line.options else values_of_original(subject, xpath)
        rows = compare(xpath or layers_of(subject.mox), subject.mox, reference)(*call.args, **call.kwargs)
    if not line.is_quiet:
        print(verdict(rows, subject))
        display(request.viewer(subject.mox, rows))
    return rows


def _weights(request: Request) -> Any:
    subject, names = request.look(runs=True).subject, request.line.options.get("--leaf")
    selection = request.xpath() if request.line.rest else "//module_call"
    chosen = chosen_weights(selection, subject.mox, None if names is None else names.split(","))
    return tabulate(chosen, subject.mox, None if subject.obstacle() else subject.arguments().arrays())


def _nan(request: Request) -> Any:
    subject, grads = request.look(runs=True).subject, request.grads()
    mox, call = subject.mox, subject.arguments()
    with working("looking for a NaN"):
        found = find_nan(mox, grads=grads)(*call.args, **call.kwargs)
    if found is None:
        print(f"No NaN or inf reaches the {'result or its gradient' if grads else 'result'}.")
        return None
    if not request.line.is_quiet:
        _display_last(request.viewer(mox, found.node), request.namespace.shell)
    # If the NaN came in with an argument, call that by the variable that the user typed.
    key, _, below = (found.argument or "").partition("/")
    typed = subject.script.arguments.get(int(key) if key.isdecimal() else key) or ""
    if found.phase == "input" and typed.isidentifier():
        return replace(found, _cause=f"came in with `{typed}`" + (f", at {below}" if below else ""))
    return found


def _display_last(view: Any, shell: Any) -> None:
    """Displays a view below the cell's value, which IPython shows only once the cell has run."""

    def show_view(*_: Any) -> None:
        shell.events.unregister("post_execute", show_view)
        display(view)

    if shell.displayhook.exec_result is None:  # no cell is running
        display(view)
    else:
        shell.events.register("post_execute", show_view)


def _profile(request: Request) -> Any:
    mox, call = request.runnable()
    with working("compiling and timing the model"):
        times = profile(mox)(*call.args, **call.kwargs)
    if not request.line.is_quiet:
        display(request.viewer(mox, times))
    return times


def _memory(request: Request) -> Any:
    """Says the totals, and opens the tree at the module that takes most."""
    mox, grads, device = request.mox(), request.grads(by_default=True), request.device()
    with working("planning the memory"):
        rows = memory(mox, grads=grads, peak="--peak" in request.line.options or bool(device), device=device)
    if not request.line.is_quiet:
        summary, column = memory_summary(rows, mox)
        print(summary)
        display(request.viewer(mox, rows, column))
    return rows


def _collectives(request: Request) -> Any:
    mox, grads = request.mox(), request.grads()
    with working("compiling the model"):
        rows = collectives(mox, grads=grads, device=request.device())
    if not request.line.is_quiet:
        print(transfers_summary(rows))
        if len(rows):
            display(request.viewer(mox, rows))
    return rows


def _fit(request: Request) -> Mox:
    line, text = request.line, unquote(request.line.rest)
    # A size such as `16GiB` is passed on as text, and so is an empty one. Anything else is Python.
    budget = text if text[:1] in "0123456789." else request.namespace.value_of(text.removeprefix("$"))
    search = Search(request.mox(), budget or None, request.grads(by_default=True), request.device())
    attempts = search.run()
    named = f"-m {line.options['-m']} " if "-m" in line.options else ""
    print(fit_summary(attempts, search.budget, f"{named}-o fitted --no-run"))
    return attempts[-1].mox


def _diff(request: Request) -> Any:
    return diff(request.mox(), request.session.look(request.line.rest, request.namespace, runs=False).subject.mox)


def _save(request: Request) -> Any:
    line, namespace, session = request.line, request.namespace, request.session
    folder, weights = request.file_name(), line.rest
    # With no `-m` and no edits in the current Mox, the line means the result of the last `%%yax`.
    if "-m" not in line.options:
        if not session.has_edits() and (name := session.name_of_last_result(namespace, has_weights=bool(weights))):
            line.options["-m"] = name
        elif isinstance(session.current, Pinned):
            weights = weights or session.current.weights or ""
    look = request.look()
    path, saved = save_folder(
        folder, session.mox_to_save(look.subject.mox, namespace), look, weights, line.options, namespace
    )
    print(saved)
    return path


def _load(request: Request) -> Any:
    line, namespace, session = request.line, request.namespace, request.session
    look = session.look(line.options.get("-m"), namespace, runs=True)
    loaded = load_folder(request.file_name(), look, line.rest, line.options, namespace)
    session.note_loaded(loaded, namespace)
    session.announce(look, namespace, is_quiet=True)
    print(loaded.summary)
    return loaded


class Command(NamedTuple):
    """One subcommand: its function, and how its line is written."""

    run: Callable[[Request], Any]
    takes: str  # what follows the options, as the help shows it; the parser and completion read it too
    options: str  # keys of `OPTIONS`, with spaces between them
    summary: str
    example: str = ""  # of what it takes, and only if that is required

    @property
    def known(self) -> dict[str, Option]:
        return {name: OPTIONS[name] for name in self.options.split()}

    @property
    def takes_xpath(self) -> bool:
        return "XPATH" in self.takes

    def usage(self, name: str) -> str:
        options = [
            f"[{name}]" if option.may_be_bare or not option.value else f"[{name} {option.value}]"
            for name, option in self.known.items()
        ]
        return " ".join(filter(None, ["%yax", name, *options, self.takes]))


_PICTURE = "-m --root --depth --no-fold"
COMMANDS = {
    "trace": Command(
        _trace, "CALL", "--weights", "trace a call, and follow it as the notebook changes", "model.apply(variables, x)"
    ),
    "use": Command(_use, "EXPR", "-w", "work on a Mox or a %%yax result", "mox"),
    "group": Command(_group, "EXPR", "-m", "make nodes of a pattern, in the current trace", "attention"),
    "query": Command(_query, "XPATH", "-m", "the matches as a DataFrame", "//Dense[@features=10]"),
    "tree": Command(_tree, "[XPATH]", "-m -w --tokens", "the live tree"),
    "graph": Command(_graph, "[XPATH]", _PICTURE, "the dataflow as a picture"),
    "export": Command(_export, "FILE [XPATH]", _PICTURE, "write .svg, .png, .pdf, .html, .json, …", "model.svg"),
    "source": Command(_source, "XPATH", "-m", "the code behind a node", "//relu"),
    "stats": Command(
        _stats, "XPATH", "-m -w --grads --max-steps", "run it: mean, std, zeros and NaNs of outputs", "//Dense"
    ),
    "capture": Command(
        _capture, "XPATH", "-m -w --grads --inputs --reduce --max-steps", "run it: the outputs themselves", "//Dense"
    ),
    "sweep": Command(
        _sweep,
        "XPATH [-> REPL]",
        "-m -w --metric --over --estimate --tokens",
        "run it: what each match's edit does to a metric",
        "--metric=jnp.sum //Dense -> patch(0)",
    ),
    "compare": Command(_compare, "[XPATH]", "-m -w --to", "run it: the layer where a result leaves its original"),
    "weights": Command(_weights, "[XPATH]", "-m -w --leaf", "a row for each array: shape, norm, range and NaNs"),
    "nan": Command(_nan, "", "-m -w --grads", "run it: where a NaN or inf began"),
    "profile": Command(_profile, "", "-m -w", "run it: device time by module"),
    "memory": Command(_memory, "", "-m --grads --peak --device", "bytes of weights and of activations by module"),
    "fit": Command(_fit, "[BUDGET]", "-m --grads --device", "the edits that make the gradient fit, as in 16GiB"),
    "collectives": Command(_collectives, "", "-m --grads --device", "the transfers between devices, by module"),
    "diff": Command(_diff, "EXPR", "-m", "what another Mox or a %%yax result changed", "edited"),
    "save": Command(
        _save,
        "FOLDER [WEIGHTS]",
        "-m --format --names --rest --overwrite",
        "write the edits and weights",
        "-m tuned my_folder",
    ),
    "load": Command(_load, "FOLDER [WEIGHTS]", "-m --functions --names", "the saved (edited, weights)", "my_folder"),
}
