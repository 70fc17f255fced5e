"""`%%yax`: applies the rules, migrates the weights, and compares the result with the original."""

import keyword
import statistics
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from yax_nb._analyse.calls import Grads, check_grads, matches
from yax_nb._analyse.diff import diff
from yax_nb._edit.literals import python
from yax_nb._edit.substitute import sub
from yax_nb._errors import YaxError
from yax_nb._magics.cell import comparison
from yax_nb._magics.cell.report import Applied, Figures, Report
from yax_nb._magics.cell.result import Result
from yax_nb._magics.following.subject import Look, Subject, WeightChanges
from yax_nb._magics.following.trace import trace
from yax_nb._magics.line.request import whole_number
from yax_nb._magics.parsing.lines import Line
from yax_nb._magics.parsing.namespace import Namespace
from yax_nb._magics.parsing.replacements import RuleValue
from yax_nb._magics.parsing.rules import CELL_OPTIONS, CellRule, at_line, parse_rules
from yax_nb._magics.progress import stages
from yax_nb._magics.script import Script, new_name
from yax_nb._magics.session import Session
from yax_nb._query.selection import select
from yax_nb._query.xpath import XPath, nodes_in
from yax_nb._tree.nodes import Mox

USAGE = "`%%yax [-m NAME] [-w WEIGHTS] [-o NAME] [--resize] [--seed N] [--grads] [--no-run] [CALL]`"


def run_cell(line: Line, cell: str, namespace: Namespace, session: Session) -> Result:
    """Runs one `%%yax` cell. `line` is its first line, and `cell` holds the rules."""
    _read_header(line)
    options, should_run = line.options, "--no-run" not in line.options
    seed = whole_number("--seed", options.get("--seed") or "0", namespace)
    grads = namespace.value_of(typed) if (typed := options.get("--grads")) else "--grads" in options
    check_grads(grads)
    rules, ends_quietly = parse_rules(cell)
    line.is_quiet |= ends_quietly

    runs = 2 if grads else 1
    # Beside the rules and the runs, the stages are tracing, migrating and comparing the trees.
    with stages(len(rules) + 3 + (comparison.STAGES * runs if should_run else 0)) as begin:
        begin("tracing")
        if line.rest:
            look = Look(trace(line.rest, namespace).subject, f"`{line.rest}`")
        else:
            look = session.look(options.get("-m"), namespace, runs=True, weights=options.get("-w"))
        session.announce(look, namespace, is_quiet=True)  # the report says what it is about
        before = look.subject.fitted()
        name = new_name("edited")
        resize = (options.get("--resize") or "").lower() or "--resize" in options  # the typed value, else a bool
        mox, script, applied = _apply(rules, before, name, namespace, resize, begin)
        begin("migrating the weights")
        after, weights, changes = _migrated(replace(before, script=script), mox, name, seed)
        begin("comparing the trees")
        why_not_run = _obstacle(before, after) if should_run else "`--no-run` was given"
        report = Report(
            rules=applied,
            before=_figures(before.mox),
            after=_figures(mox),
            weights=changes,
            diff=diff(before.mox, mox),
            why_not_run=why_not_run,
            about=look.about,
            # IPython numbers each cell's value, but it leaves `_` alone once the user has assigned to that.
            name=options.get("-o") or f"_{namespace.shell.displayhook.prompt_count}",
        )
        output = baseline = None
        if why_not_run is None:
            output, baseline, report = _run(before, after, report, grads, begin)

    # The script may assign to a variable that holds the Mox it starts from, but to no other.
    taken = [str(name) for name, value in namespace.names.items() if value is not before.mox]
    code = after.script.code(taken, run=why_not_run is None)
    result = Result(mox, weights, output, baseline, report, code, after)
    if target := options.get("-o"):
        namespace.shell.user_ns[target] = result
    session.note_result(result)
    return result


def _read_header(line: Line) -> None:
    """Takes the options off the first line, so that only a call may be left, and refuses what does not go together."""
    line.drop_ending(python=True)
    line.take_options(CELL_OPTIONS, USAGE)
    line.refuse_late_options(CELL_OPTIONS, "call")
    if line.options.get("--grads") == "lambda":
        raise line.mistake("Put a lambda in brackets: `--grads=(lambda out: out.sum())`.")
    if "--grads" in line.options and "--no-run" in line.options:
        fix = f"leave it out, and then run `%yax memory -m {line.options.get('-o') or '_'}`"
        raise line.mistake(f"`--grads` runs the gradient. For what shapes can tell of it, {fix}.")
    name = line.options.get("-o")
    if name is not None and (not name.isidentifier() or keyword.iskeyword(name)):
        raise YaxError(f"`-o` takes the name of a variable for the result, such as `-o tuned`. Got `{name}`.")
    if line.rest.lstrip("\"'").startswith("/"):
        raise line.mistake("Rules go on the lines below `%%yax`.")
    if line.rest.isidentifier() and line.options.get("--grads", "") is None:
        raise line.mistake(f"A function is joined to its option, as in `--grads={line.rest}`.")
    if line.rest.isidentifier():
        raise line.mistake(f"A call is needed here, with its arguments. For a Mox or a result write `-m {line.rest}`.")
    if line.rest and "-m" in line.options:
        raise line.mistake("Give either `-m NAME` or a call, not both.")
    if line.rest and "-w" in line.options:
        raise line.mistake("A call has its weights among its arguments. Put them there, and leave out `-w`.")


def _apply(
    rules: list[CellRule],
    before: Subject,
    name: str,
    namespace: Namespace,
    resize: Any,
    begin: Callable[[str], None],
) -> tuple[Mox, Script, tuple[Applied, ...]]:
    """Applies the rules in turn. Returns the edited Mox, the script that makes it as `name`, and what each rule did."""
    mox, script = before.mox, before.script
    applied: list[Applied] = []
    for rule in rules:
        begin(f"the rule on line {rule.line}")
        with at_line(rule.line):
            xpath, replacement = namespace.xpath(rule.xpath), RuleValue(rule.expression, namespace)
            if applied and any(nodes_in(value, before.mox) for value in xpath.variables.values()):
                raise YaxError("Nodes and rows belong to the unedited Mox, so a rule that uses them must come first.")
            count = len(select(xpath, mox)) or len(matches(xpath, mox))  # that raises, with advice
            mox = sub(xpath, replacement.value(), mox, resize=resize)
        old = name if applied else script.mox
        script, recipe = replacement.write(script)
        query = _query_text(xpath, before.mox, old, namespace)
        options = f", resize={resize!r}" if resize else ""
        script = script.then(f"{name} = yax.sub({query}, {recipe}, {old}{options})")
        applied.append(Applied(rule.line, rule.xpath, rule.expression.text, count, len(replacement.left)))
    return mox, script, tuple(applied)


def _migrated(before: Subject, edited: Mox, name: str, seed: int) -> tuple[Subject, Any, WeightChanges]:
    """Calls `Subject.migrated`, and gives advice if that runs out of memory."""
    try:
        return before.migrated(edited, name, seed)
    except Exception as error:
        if not comparison.is_out_of_memory(error):
            raise
        raise YaxError(
            "The new weights ran out of memory, so there is no result. Free some, or edit a trace that needs "
            "no weights, as in `%%yax model(x)`."
        ) from error


def _obstacle(before: Subject, after: Subject) -> str | None:
    """Returns why the two models cannot be run, or None if they can."""
    if before.call is not None and after.call is None:
        return "the edited model takes more arguments. Call `.mox` with them at the end"
    return before.obstacle()


def _run(
    before: Subject, after: Subject, report: Report, grads: Grads, begin: Callable[[str], None]
) -> tuple[Any, Any, Report]:
    """Returns the edited model's output, the original's, and the report with what was measured."""

    def measure(grads: Grads) -> list[comparison.Measured]:
        old, new = (comparison.Measured(subject.mox, subject.arguments(), grads) for subject in (before, after))
        comparison.run_both(old, new, begin)
        return [old, new]

    figures = [report.before, report.after]
    if grads:  # first, so that its memory is free again when the outputs come
        runs = measure(grads)
        figures = [
            each._replace(gradient=_with_times(each._replace(flops=None, flops_at_least=None), run))
            for each, run in zip(figures, runs)
        ]
        report = replace(report, gradient_difference=comparison.gradient_difference(*runs))
        del runs
    old, new = measure(False)
    report = replace(
        report,
        device=comparison.describe_devices(new.devices or old.devices),
        before=_with_times(figures[0], old),
        after=_with_times(figures[1], new),
        difference=comparison.difference_of(old, new),
    )
    return new.output, old.output, report


def _query_text(xpath: XPath, mox: Mox, mox_name: str, namespace: Namespace) -> str:
    """Returns the query as Python. The script traces anew, so it must find again the nodes that a variable holds."""
    arguments = [repr(xpath.text)]
    for name, value in xpath.variables.items():
        places = [node.xpath for node in nodes_in(value, mox)]
        written = name if namespace.names.get(name) is value else python(value)  # an `XPath` brings its own
        arguments.append(
            f"{name}=[yax.query(place, {mox_name})[0] for place in {places}]" if places else f"{name}={written}"
        )
    return f"yax.XPath({', '.join(arguments)})" if xpath.variables else arguments[0]


def _figures(mox: Mox) -> Figures:
    """Returns the figures that are known without running the model."""
    return Figures(
        mox._costs.num_params,
        mox.attrs.get("flops"),
        flops_at_least=mox.attrs.get("flops_at_least"),
        weight_bytes=sum(w.size * w.symbol.value.dtype.itemsize for w in mox.weights),
    )


def _with_times(figures: Figures, run: comparison.Measured) -> Figures:
    return figures._replace(
        time=min(run.times, default=None),  # as `timeit` advises: whatever else the machine does can only add to it
        time_noise=statistics.median(run.times) - min(run.times) if run.times else 0.0,
        peak_memory=run.peak_memory,
        out_of_memory=run.is_out_of_memory,
        compile_time=run.compile_time,
    )
