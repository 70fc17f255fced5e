"""The CALL that the user typed, kept up to date part by part.

A part is evaluated again only once something that it reads has changed, so that `next(batches)` draws one batch
however often the weights beside it are trained.
"""

import ast
import copy
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from types import CodeType
from typing import Any, NamedTuple

from yax_nb._errors import YaxError
from yax_nb._magics.following.core import CallArguments, stateful_owner
from yax_nb._magics.following.reads import reads
from yax_nb._magics.following.snapshot import Scratch, Snapshot
from yax_nb._magics.parsing.namespace import Expression, Namespace
from yax_nb._magics.script import Script, new_name
from yax_nb._query.language.tokens import mistake
from yax_nb._tree.nodes import preorder

EXAMPLE = "`model.apply(variables, x)`"
# To take `data[:8]` anew is quicker than to see whether more bytes than this have changed.
BUDGET = 2**26
# What is inside these is evaluated later, repeatedly or not at all.
_LAZY = (ast.Lambda, ast.IfExp, ast.BoolOp, ast.Compare, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)


class Watched(NamedTuple):
    """What a part read when it was last evaluated."""

    code: CodeType
    names: Mapping[str, Any]
    snapshot: Snapshot

    def now(self) -> Snapshot:
        """Returns a new snapshot of what the code reads."""
        return self.snapshot.of(reads(self.code, self.names))

    def changes(self) -> list[str]:
        """Returns the names behind which something has changed since `snapshot`."""
        return self.snapshot.changes(self.now())


class _CallPart:
    """The function, an argument, or a call inside either. Each call inside it is a part of its own."""

    def __init__(
        self, expression: Expression, tree: ast.expr, namespace: Namespace, *, is_unpacked: bool = False
    ) -> None:
        self.expression, self.namespace, self.is_unpacked = expression, namespace, is_unpacked
        self.inner: dict[str, _CallPart] = {}  # by the names that stand for them in `tree`
        self.tree = self._without_calls(tree)
        # A part such as `data[:8]` calls nothing, and so may be evaluated again whenever there is doubt.
        self.only_looks_up = not any(isinstance(each, (ast.Call, *_LAZY)) for each in ast.walk(self.tree))
        code = compile(ast.Expression(self.tree), "<call>", "eval", dont_inherit=True)
        self.watch = Watched(code, namespace.names, Snapshot(budget=BUDGET if self.only_looks_up else math.inf))
        self.value: Any = None
        self.is_due, self.is_listed = True, False

    def _without_calls(self, tree: Any) -> Any:
        """Returns a copy in which a name stands for each call below the top."""

        def replaced(child: Any) -> Any:
            if isinstance(child, ast.Call):
                name = f"call {len(self.inner)}"
                self.inner[name] = _CallPart(self.expression, child, self.namespace)
                return ast.copy_location(ast.Name(name, ast.Load()), child)
            return self._without_calls(child) if isinstance(child, ast.AST) else child

        # Not `deepcopy`: after a traceback, IPython has linked the nodes that all trees share to whole modules.
        tree = copy.copy(tree)
        if not isinstance(tree, _LAZY):
            for field, child in ast.iter_fields(tree):
                setattr(tree, field, list(map(replaced, child)) if isinstance(child, list) else replaced(child))
        return tree

    def check(self) -> list[str]:
        """Finds out whether it is due to be evaluated, and gives the names that have changed."""
        now = self.watch.now()
        changes = self.watch.snapshot.changes(now)
        changes += [name for part in self.inner.values() for name in part.check()]
        self.is_due |= bool(changes) or not now.is_complete or any(part.is_due for part in self.inner.values())
        return changes

    def evaluate(self) -> Any:
        """Returns its value, which is computed anew only if it is due."""
        if not self.is_due:
            return self.value
        for part in self.inner.values():
            part.is_due |= issubclass(type(part.value), Iterator)  # a `zip(...)` was used up the last time
        values = {name: part.evaluate() for name, part in self.inner.items()}
        before = None if self.only_looks_up else self.watch.now()
        value = self.namespace.evaluate(self.expression, self.tree, **values)
        # An iterator behind a `*` would be empty the next time, so its items are kept.
        self.is_listed = self.is_unpacked and not isinstance(value, Sequence)
        self.value = [*value] if self.is_listed else value
        self.settle({} if before is None else before.written(reads(self.watch.code, self.watch.names)))
        self.is_due = False
        return self.value

    def settle(self, scratch: Scratch) -> None:
        """Takes the present state as unchanged, and ignores the places in `scratch` from now on."""
        blank = replace(self.watch.snapshot, scratch={**self.watch.snapshot.scratch, **scratch})
        self.watch = self.watch._replace(snapshot=blank.of(reads(self.watch.code, self.watch.names)))


class Evaluated(NamedTuple):
    """What a typed call comes to at one moment: the function and its arguments, before that is called."""

    fn: Any
    call: CallArguments
    script: Script  # gives the Mox and its arguments, but for the weights of a module
    weights: int | str | None  # as `make_mox` takes it


class TypedCall:
    """The text of a call, split into parts that each keep their last value. `check` must precede a new `evaluate`."""

    def __init__(self, text: str, namespace: Namespace, weights: str | None = None) -> None:
        """`weights` is an argument as the call writes it, or its position or keyword."""
        self.text, self._expression, self._weights = text, Expression(text), weights
        self.line = f"%yax trace {f'--weights {weights} ' if weights else ''}{text}"
        tree = self._expression.tree
        if not isinstance(tree, ast.Call):
            raise mistake(text, len(text), _not_a_call(tree))
        self._tree = tree
        self._function = _CallPart(self._expression, tree.func, namespace)
        self._written: list[ast.expr | ast.keyword] = [*tree.args, *tree.keywords]
        self._arguments = [
            _CallPart(self._expression, _unwrapped(each), namespace, is_unpacked=isinstance(each, ast.Starred))
            for each in self._written
        ]
        self._parts = list(preorder([self._function, *self._arguments], lambda part: list(part.inner.values())))
        self.version = 0  # counts the checks that found a change
        self._changed_in: dict[str, int] = {}  # for each name, the version in which it last changed

    @property
    def watches(self) -> tuple[Watched, ...]:
        return tuple(part.watch for part in self._parts)

    @property
    def is_due_to_call(self) -> bool:
        """Whether `evaluate` would call a function."""
        return any(part.is_due and not part.only_looks_up for part in self._parts)

    def check(self, since: int) -> list[str]:
        """Looks for changes, and returns the names that have changed after that version. Runs no code of the user's."""
        if changes := [name for part in (self._function, *self._arguments) for name in part.check()]:
            self.version += 1
            self._changed_in |= dict.fromkeys(changes, self.version)
        return sorted(name for name, last in self._changed_in.items() if last > since)

    def settle(self, scratch: Scratch) -> None:
        """Takes the present state as unchanged: what evaluating or tracing has changed is no change of the user's."""
        for part in self._parts:
            part.settle(scratch)

    def release(self) -> None:
        """Lets go of the values that can be looked up again. What a call gave stays, since a call may have effects."""
        for part in self._parts:
            if part.only_looks_up and not part.inner:
                part.value, part.is_due = None, True

    def evaluate(self) -> Evaluated:
        """Evaluates the parts that are due. It does not make the outermost call."""
        has_effects = self.is_due_to_call
        fn = self._function.evaluate()
        if isinstance(fn, type):
            message = f"This only makes a `{fn.__name__}`. Call that too, as in {EXAMPLE}."
            raise mistake(self.text, len(self.text), message)
        call, script = self._evaluate_arguments()
        if has_effects:
            self.settle({})
        function, name = self._expression.text_of(self._tree.func), new_name("mox")
        # `--weights` may give an argument's text, and `make_mox` needs its position or keyword.
        named = (key for key, text in script.arguments.items() if self._weights in (text, str(key)))
        weights = next(named, self._weights) if self._weights else self._weights
        function += "" if weights is None else f", weights={weights!r}"
        script = replace(script.then(f"{name} = {script.call(f'yax.make_mox({function})')}"), mox=name)
        return Evaluated(fn, call, script, weights)

    def owner_text(self, fn: Any) -> str | None:
        """Returns Python for the model that holds its weights behind `fn`, if there is one."""
        owner, function = stateful_owner(fn), self._tree.func
        if owner is None:
            return None
        if owner is fn:
            return self._expression.text_of(function)
        if isinstance(function, ast.Attribute) and function.attr == fn.__name__:
            return self._expression.text_of(function.value)
        return f"{self._expression.text_of(function)}.__self__"

    def _evaluate_arguments(self) -> tuple[CallArguments, Script]:
        """Returns the arguments, and a script that has an expression for each."""
        args: list[Any] = []
        kwargs: dict[str, Any] = {}
        texts: dict[int | str, str | None] = {}
        script = Script("")
        for written, part in zip(self._written, self._arguments):
            inner = _unwrapped(written)
            value, text = part.evaluate(), self._expression.text_of(inner)
            is_spread = part.is_unpacked or (isinstance(written, ast.keyword) and written.arg is None)
            has_effect = any(isinstance(each, ast.Call | ast.NamedExpr) for each in ast.walk(inner))
            if part.is_listed:
                text, has_effect = f"list({text})", True
            # The script uses each argument several times, so one that must be evaluated just once gets a variable.
            if has_effect or (is_spread and not isinstance(inner, ast.Name | ast.Attribute)):
                name = new_name(getattr(written, "arg", None) or "argument")
                script, text = script.then(f"{name} = {text}"), name
            if isinstance(written, ast.keyword):
                for key, item in ({written.arg: value} if written.arg else {**value}).items():
                    if key in kwargs:
                        raise YaxError(f"The argument `{key}` is given twice.")
                    kwargs[key], texts[key] = item, f"{text}[{key!r}]" if is_spread else text
            else:
                for index, item in enumerate(value if is_spread else [value]):
                    texts[len(args)] = f"{text}[{index}]" if is_spread else text
                    args.append(item)
        return CallArguments(tuple(args), kwargs), replace(script, arguments=texts)


def _unwrapped(argument: ast.expr | ast.keyword) -> ast.expr:
    """Returns the expression of an argument, without its `*`, `**` or keyword."""
    return argument.value if isinstance(argument, ast.Starred | ast.keyword) else argument


def _not_a_call(tree: ast.expr) -> str:
    """Returns the message for an expression that should have been a call."""
    if any(isinstance(part, ast.Call) for part in ast.walk(tree)) and not isinstance(tree, ast.Lambda):
        return f"The line must end with the call, as in {EXAMPLE}. Put what follows it in a function."
    return f"A call is needed here, with its arguments, as in {EXAMPLE}. For a Mox there is `%yax use`."
