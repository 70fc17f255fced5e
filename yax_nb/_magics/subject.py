"""What a magic works on: a Mox, the arguments to run it with, and the Python that gives both."""

import ast
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax

from yax_nb._edit.weights import migrate_arguments, weight_places
from yax_nb._errors import YaxError
from yax_nb._magics.scope import Expression, Scope
from yax_nb._magics.script import Script, new_name
from yax_nb._query.tokens import mistake
from yax_nb._trace.arguments import take_call
from yax_nb._trace.hosts import Args, Kwargs
from yax_nb._trace.pytrees import is_stateful, is_tracer, take_arrays
from yax_nb._trace.tracing import as_function, make_mox
from yax_nb._tree.nodes import Mox, program_of
from yax_nb._tree.symbols import KeyPath, Weight, path_text

EXAMPLE = "`model.apply(variables, x)`"


class Call(NamedTuple):
    args: Args
    kwargs: Kwargs

    @property
    def by_key(self) -> dict[int | str, Any]:
        return dict(enumerate(self.args)) | self.kwargs

    def identities(self) -> dict[KeyPath, int]:
        signature, arrays, _ = take_call(*self)
        return dict(zip(signature.paths, map(id, arrays)))

    def obstacle(self) -> str | None:
        """Why this call cannot be run, if it cannot."""
        signature, arrays, _ = take_call(*self)
        for array, path in zip(arrays, signature.paths):
            place = path_text(path)
            if isinstance(array, jax.ShapeDtypeStruct):
                return f"argument {place} is only a shape"
            if isinstance(array, jax.Array) and not is_tracer(array) and array.is_deleted():
                return f"argument {place} has been deleted or donated"
        return None

    def copy(self) -> "Call":
        """The same arrays in new NNX objects and refs, so that a run updates nothing of the user's."""
        signature, arrays, _ = take_call(*self)
        copies = [jax.new_ref(array[...]) if isinstance(array, jax.Ref) else array for array in arrays]
        return Call(*signature.fill(copies)[:2])


@dataclass(frozen=True)
class Subject:
    mox: Mox
    call: Call | None  # None for a Mox that was made outside the magics
    script: Script

    def obstacle(self) -> str | None:
        """Why it cannot be run and what to do about it, or None."""
        if self.call is None:
            return "its arguments are not known. Trace a call of the Mox: `%yax trace mox(variables, x)`"
        if None in self.script.arguments.values():
            return f"the module was traced without weights. Trace {EXAMPLE}"
        obstacle = self.call.obstacle()
        return obstacle and f"{obstacle}. Trace the call again with real arrays"

    def arguments(self) -> Call:
        """Arguments to run it with."""
        if obstacle := self.obstacle():
            raise YaxError(f"This command runs the model, but {obstacle}.")
        assert self.call is not None
        return self.call.copy()

    def as_it_is_now(self) -> "Subject":
        """Traced again, if an NNX model or a config among the arguments has been changed in place."""
        if self.call is None:
            return self
        return replace(self, mox=program_of(self.mox).program.prepare(*self.call)[0].mox)

    def migrated(self, edited: Mox, name: str, seed: int) -> "Migration":
        """Carries the arguments over to an edit of this Mox, which the script calls `name`."""
        before = self.call or Call(*program_of(self.mox).signature.abstract())
        done = program_of(self.mox).program.edits
        edits = program_of(edited).program.edits[len(done) :]
        since = self.mox if done else None
        args, kwargs, weights = migrate_arguments(edited, *before, jax.random.key(seed), since=since)
        after = Call(tuple(args), dict(kwargs))

        old, new = before.identities(), after.identities()
        changed = {path[0] for path, _ in old.items() ^ new.items()}
        models = {place[0] for place in weight_places(program_of(edited))}
        holders = [
            key for key, value in after.by_key.items() if key in changed or (key in models and is_stateful(value))
        ]
        if any(edit.mirrors for edit in edits):
            script = replace(self.script, mox=name, arguments={}, can_run=False).then(
                f"# Now `yax.migrate({name}, params)`, and make the optimiser's state anew from the result."
            )
        else:
            script = self.script.migrated(name, holders, seed, is_stacked=bool(done))
        is_complete = self.call is not None and not any(edit.extra_inputs for edit in edits)
        changes = _changes(_by_identity(self.mox, old), _by_identity(edited, new))
        return Migration(Subject(edited, after if is_complete else None, script), weights, changes)


class WeightChanges(NamedTuple):
    kept: tuple[Weight, ...]
    added: tuple[Weight, ...]
    dropped: tuple[Weight, ...]


class Migration(NamedTuple):
    subject: Subject
    weights: Any
    changes: WeightChanges


def _by_identity(mox: Mox, identities: dict[KeyPath, int]) -> dict[Hashable, Weight]:
    # A replacement may put a new array under an old name and shape.
    return {(w.collection, w.path, identities.get(w.argument or ())): w for w in mox.weights}


def _changes(old: dict[Hashable, Weight], new: dict[Hashable, Weight]) -> WeightChanges:
    return WeightChanges(
        kept=tuple(weight for key, weight in new.items() if key in old),
        added=tuple(weight for key, weight in new.items() if key not in old),
        dropped=tuple(weight for key, weight in old.items() if key not in new),
    )


def trace(text: str, scope: Scope) -> Subject:
    """Evaluates the function and the arguments of the call in `text`, and traces it."""
    expression = Expression(text)
    tree = expression.tree
    if not isinstance(tree, ast.Call):
        raise mistake(text, len(text), _not_a_call(tree))
    fn = scope.evaluate(expression, tree.func)
    if isinstance(fn, type):
        raise mistake(text, len(text), f"This only makes a `{fn.__name__}`. Call that too, as in {EXAMPLE}.")
    script = Script("")
    call, script = _arguments(expression, tree, scope, script)
    traceable, args = as_function(fn, *call)
    mox = make_mox(traceable)(*args, **call.kwargs)

    function, name = expression.text_of(tree.func), new_name("mox")
    script = replace(script.then(f"{name} = {script.call(f'yax.make_mox({function})')}"), mox=name)
    if len(args) > len(call.args):  # a module: the Mox takes its weights first
        moved = {key + 1 if isinstance(key, int) else key: text for key, text in script.arguments.items()}
        owner = _owner(fn, expression, tree.func) if is_stateful(args[0]) else None
        script = replace(script, arguments={0: owner, **moved})
    # In containers of our own: the user may put other arrays into theirs.
    arrays, template = take_arrays((args, call.kwargs))
    return Subject(mox, Call(*template.fill(arrays)), script)


def _not_a_call(tree: ast.expr) -> str:
    if any(isinstance(part, ast.Call) for part in ast.walk(tree)) and not isinstance(tree, ast.Lambda):
        return f"The line must end with the call, as in {EXAMPLE}. Put what follows it in a function."
    return f"A call is needed here, with its arguments, as in {EXAMPLE}. For a Mox there is `%yax use`."


def _owner(fn: Any, expression: Expression, function: ast.expr) -> str:
    if is_stateful(fn):
        return expression.text_of(function)
    if isinstance(function, ast.Attribute) and function.attr == fn.__name__:
        return expression.text_of(function.value)
    return f"{expression.text_of(function)}.__self__"


def _arguments(expression: Expression, tree: ast.Call, scope: Scope, script: Script) -> tuple[Call, Script]:
    """Evaluates each argument once, and notes how the script can name it."""
    args: list[Any] = []
    kwargs: dict[str, Any] = {}
    texts: dict[int | str, str | None] = {}
    parts: list[ast.expr | ast.keyword] = [*tree.args, *tree.keywords]
    for part in parts:
        inner = part.value if isinstance(part, ast.Starred | ast.keyword) else part
        value, text = scope.evaluate(expression, inner), expression.text_of(inner)
        is_spread = isinstance(part, ast.Starred) or (isinstance(part, ast.keyword) and part.arg is None)
        if isinstance(part, ast.Starred) and not isinstance(value, Sequence):
            value, text, inner = [*value], f"list({text})", tree
        has_effect = any(isinstance(each, ast.Call | ast.NamedExpr) for each in ast.walk(inner))
        if has_effect or (is_spread and not isinstance(inner, ast.Name | ast.Attribute)):
            name = new_name(getattr(part, "arg", None) or "argument")
            script, text = script.then(f"{name} = {text}"), name
        if isinstance(part, ast.keyword):
            for key, item in ({part.arg: value} if part.arg else {**value}).items():
                if key in kwargs:
                    raise YaxError(f"The argument `{key}` is given twice.")
                kwargs[key], texts[key] = item, f"{text}[{key!r}]" if is_spread else text
        else:
            for index, item in enumerate(value if is_spread else [value]):
                texts[len(args)] = f"{text}[{index}]" if is_spread else text
                args.append(item)
    return Call(tuple(args), kwargs), replace(script, arguments=texts)
