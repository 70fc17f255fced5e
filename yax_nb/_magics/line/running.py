"""Runs one `%yax` line: it takes the command and its options, and prints the help or says what is wrong with them."""

from typing import Any

from yax_nb._magics.line.commands import COMMANDS, OPTIONS
from yax_nb._magics.line.request import Request
from yax_nb._magics.parsing.lines import Line, unquote
from yax_nb._magics.parsing.namespace import Namespace
from yax_nb._magics.session import Session
from yax_nb._query.language.tokens import did_you_mean, nearest

_HELP = """
An XPATH may be just names or types, as in `q_proj, v_proj` or `Dense, !lm_head`. Options go before it,
and its quotes are optional. `$n` in it is the notebook's variable, and `{q}` the query or names that `q` holds.
  -m NAME                   work on this Mox or %%yax result, not on the last trace
  -w WEIGHTS                run it on these weights, or on these and the rest of its own
  --weights NAME            trace: the argument that holds the weights of a model with no modules
  --root XPATH, --depth N   graph, export: the node to draw, and how many levels to open
  --no-fold                 graph, export: draw each of a run of like blocks
  --grads[=FUNCTION]        gradients of the output, or of FUNCTION(output)
  --peak                    memory: compile, and show what is alive at the peak
  --device CARD             memory, fit, collectives: plan for an H100, A100 or L4 that is not here
  --max-steps N             stats, capture: the steps of a `while` loop to keep
  --inputs                  capture: the arguments in place of the output
  --reduce FUNCTION         capture: keep only FUNCTION(array)
  --metric FUNCTION         sweep: what to measure, if the output is no scalar
  --over AXES, --estimate   sweep: edit each index of these axes alone, as in `head`; use a backward pass
  --to DICT                 compare: with these arrays by path, such as PyTorch's hooks give
  --tokens LIST             tree, sweep: labels for the positions of a sequence
  --leaf NAMES              weights: only the arrays of these names, as in bias,scale
  --functions DICT          load: your own functions and classes, by name
  --format peft             save: write an adapter for PEFT
  --names NAMES             save, load: a dict or a function from our layers' names to PyTorch's
  --rest WEIGHTS            save: where to find the statistics that WEIGHTS lacks
  --overwrite               save: replace whatever weights the folder holds

%%yax [-m NAME] [-w WEIGHTS] [-o NAME] [--resize[=force]] [--seed N] [--grads[=FUNCTION]] [--no-run] [CALL]
//relu -> jax.nn.gelu
q_proj, v_proj -> lora(rank=8)
  edits the model, one rule a line, then runs it and compares it with the original."""


def help_text() -> str:
    rows = (f"{f'%yax {name} {command.takes}':29}{command.summary}" for name, command in COMMANDS.items())
    return "\n".join([*rows, _HELP])


def run_line(line: Line, namespace: Namespace, session: Session) -> Any:
    """Parses and runs one `%yax` line, and returns its value."""
    words = line.rest.split()
    line.drop_ending(python=bool(words) and words[0].lower() in ("trace", "use", "group", "diff", "save", "load"))
    if not line.rest or line.rest.split()[0].lower() in ("help", "-h", "--help"):
        print(help_text())
        return None
    # Options may stand before the command, after it, and after its file.
    line.take_options(OPTIONS, "`%yax COMMAND [OPTIONS] ...`")
    name = _take_command(line)
    command, request = COMMANDS[name], Request(line, namespace, session)
    usage = f"`{command.usage(name)}`"
    if line.rest in ("-h", "--help"):
        print(f"{command.usage(name)}\n  {command.summary}")
        return None
    if name == "trace" and line.rest:
        session.begin_trace(line.rest)
    if option := next(iter(line.options.keys() - command.known), None):
        raise line.mistake(f"There is no option `{option}` here. Usage: {usage}", line.text.index(option))
    line.take_options(command.known, usage)
    if unbracketed := [option for option, value in line.options.items() if value == "lambda"]:
        raise line.mistake(f"Put a lambda in brackets: `{unbracketed[0]}=(lambda out: out.sum())`.")
    if command.example and not line.rest:
        raise line.mistake(f"The {command.takes.split()[0]} is missing, as in `%yax {name} {command.example}`.")
    if command.takes.startswith(("FILE", "FOLDER")):
        request.file = unquote(line.take_word())
        line.take_options(command.known, usage)
    if line.rest and not command.takes:
        raise line.mistake(f"`%yax {name}` takes only options. Usage: {usage}")
    line.refuse_late_options(command.known, "query" if command.takes_xpath else "expression")
    return command.run(request)


def _take_command(line: Line) -> str:
    """Takes the command's name, which a query may follow with no space. If there is none, it raises with a guess."""
    start, rest = line.at, line.rest
    word = next(iter(rest.replace("/", " /").replace("'", " '").replace('"', ' "').split()), "")
    if word.lower() in COMMANDS:
        return line.take(len(word)).lower()
    if "->" in rest:
        fix = " Rules go in a cell of their own, below a line `%%yax`."
    elif unquote(rest).startswith(("/", "count(")):
        fix = f" Did you mean `%yax query {rest}`?"
    elif rest.endswith(")") and "(" in word:
        fix = f" Did you mean `%yax trace {rest}`?"
    else:
        fix = did_you_mean(nearest(word, COMMANDS)) or f" They are: {', '.join(COMMANDS)}."
    raise line.mistake(f"`%yax` needs one of its commands here.{fix}", start)
