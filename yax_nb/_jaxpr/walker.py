"""As `jax.core.eval_jaxpr`, but chosen equations are replaced or watched, at any depth.

An equation whose bodies hold nothing of interest is bound as it is. Any other is opened: its rule in `_RULES` calls
`jax.jit`, `lax.scan` or their kin anew, on a function that walks the body. Values may pass through such an equation on
the side, in as feeds and out as taps.
"""

import functools
from collections import ChainMap
from collections.abc import Callable, Hashable, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core, source_info_util
from jax.interpreters import ad, batching, mlir

from yax_nb._errors import EditError, YaxError
from yax_nb._jaxpr import compat
from yax_nb._jaxpr.compat import BodyAddress

# Values that enter or leave a body on the side. A key is the body's address and anything else.
Channel = dict[tuple[BodyAddress, Hashable], Any]
STEPS = -1  # the tap that counts a `while`'s steps; a number like the keys beside it, since JAX sorts them


@dataclass
class BodyRun:
    """One pass through one body."""

    address: BodyAddress
    iteration: Any = None  # counts through all enclosing scans; None outside any
    feeds: Channel = field(default_factory=dict)  # each enclosing scan has taken one leading axis off
    taps: Channel = field(default_factory=dict)  # each enclosing scan will put one leading axis on
    env: MutableMapping[Any, Any] = field(default_factory=dict)  # the value of each variable so far

    def read(self, atom: Any) -> Any:
        return atom.val if isinstance(atom, core.Literal) else self.env[atom]

    def fork(self) -> "BodyRun":
        """Returns a run that sees the values of this one, and keeps those that it makes to itself."""
        return replace(self, taps={}, env=ChainMap({}, self.env))


class Splice(NamedTuple):
    """A function that stands in for the equations from its key in `Walker.splices` up to `stop`."""

    stop: int
    operands: Sequence[Any]
    results: Sequence[Any]
    # It gets the run, the replaced equations as a function of `operands`, and the operands' values.
    fn: Callable[[BodyRun, Callable[..., list[Any]], list[Any]], Sequence[Any]]


class Walker:
    """Evaluates a jaxpr with splices and watchers. A subclass may override `run`, `evaluate` or `bind`.

    The keys of both are a body's address and the index of an equation in it. Watchers run after their equation.
    `rewritten` has further bodies that are to be opened, because a subclass changes them.

    Of what is tapped in a body of a `while`, the first `max_steps` steps come out along a leading axis, with zeros
    for those that did not run. How many ran is tapped too, as that body's `STEPS`.
    """

    counts_iterations = True  # whether each opened scan gets an index, for `BodyRun.iteration`

    def __init__(
        self,
        splices: Mapping[tuple[BodyAddress, int], Splice] | None = None,
        watchers: Mapping[tuple[BodyAddress, int], Sequence[Callable[[BodyRun], None]]] | None = None,
        rewritten: Sequence[BodyAddress] = (),
        max_steps: int = 1,
    ) -> None:
        self.splices, self.watchers, self.max_steps = splices or {}, watchers or {}, max_steps
        # These three sets have the keys of equations that hold bodies.
        self.watched = enclosing([address for address, _ in self.watchers])
        self.rewritten = enclosing([*(address for address, _ in self.splices), *rewritten])
        self.opened = self.rewritten | self.watched

    def run(self, body: compat.Body, args: Sequence[Any], run: BodyRun) -> list[Any]:
        """Returns the results of a body for these arguments."""
        run.env.update(zip(body.jaxpr.constvars, body.consts))
        run.env.update(zip(body.jaxpr.invars, args, strict=True))
        self.evaluate(body.jaxpr.eqns, run)
        return [run.read(atom) for atom in body.jaxpr.outvars]

    def evaluate(self, eqns: Sequence[core.JaxprEqn], run: BodyRun) -> None:
        """Runs all equations of a body, whose arguments are in `run` already."""
        self._walk(eqns, 0, len(eqns), run, source_info_util.current_name_stack())

    def _walk(
        self, eqns: Sequence[core.JaxprEqn], index: int, stop: int, run: BodyRun, names: Any, spliced: int = -1
    ) -> None:
        """Runs the equations from `index` up to `stop`, under the name stack `names`.

        `spliced` is the index of the splice whose original equations these are, which must not apply again.
        """
        while index < stop:
            eqn, splice = eqns[index], self.splices.get((run.address, index)) if index != spliced else None
            # Inside a splice the equations' scopes are open already.
            name_stack = names + eqn.source_info.name_stack if spliced < 0 else names
            if splice is None:
                self.execute(eqn, index, [run.read(atom) for atom in eqn.invars], run, name_stack)
            else:
                with source_info_util.set_name_stack(name_stack):
                    original = self._original(eqns, index, splice, run)
                    values = splice.fn(run, original, [run.read(atom) for atom in splice.operands])
                run.env.update(zip(splice.results, values, strict=True))
            index = splice.stop if splice else index + 1
            for watcher in self.watchers.get((run.address, index - 1), ()):
                watcher(run)

    def _original(
        self, eqns: Sequence[core.JaxprEqn], start: int, splice: Splice, outer: BodyRun
    ) -> Callable[..., list[Any]]:
        """Returns the equations that a splice replaces, as a function of its operands."""

        def original(*values: Any) -> list[Any]:
            run, names = outer.fork(), source_info_util.current_name_stack()
            if splice.stop == start + 1 and len(eqns[start].invars) == len(values):
                # An operand may be a literal, or be there twice, as in x * x.
                self.execute(eqns[start], start, list(values), run, names)
            else:
                run.env.update(zip(splice.operands, values, strict=True))
                self._walk(eqns, start, splice.stop, run, names, start)
            return [run.read(atom) for atom in splice.results]

        return original

    def execute(self, eqn: core.JaxprEqn, index: int, args: list[Any], run: BodyRun, names: Any) -> None:
        """Binds an equation with its own traceback under the name stack `names`, and notes its results in `run`."""
        with source_info_util.user_context(eqn.source_info.traceback, name_stack=names):
            run.env.update(zip(eqn.outvars, self.bind(eqn, index, args, run)))

    def bind(self, eqn: core.JaxprEqn, index: int, args: list[Any], run: BodyRun) -> Sequence[Any]:
        """Returns the results of one equation."""
        if (run.address, index) not in self.opened:
            return compat.bind(eqn, args)
        rule = _custom if compat.has_custom_rule(eqn) else _RULES.get(compat.tag_of(eqn), _opaque)
        with eqn.ctx.manager:
            outputs, taps = rule(_Nested(self, eqn, index, run), args)
        run.taps.update(taps)
        return outputs


def last_uses(jaxpr: core.Jaxpr) -> dict[Any, int]:
    """Maps each variable that is read to the index of the last equation that reads it. Results are read last."""
    readers = [*(eqn.invars for eqn in jaxpr.eqns), jaxpr.outvars]
    return {atom: at for at, atoms in enumerate(readers) for atom in atoms if isinstance(atom, core.Var)}


def enclosing(addresses: Sequence[BodyAddress]) -> set[tuple[BodyAddress, int]]:
    """Returns the keys of the equations that hold these bodies, at any depth."""
    return {(address[:depth], address[depth][0]) for address in addresses for depth in range(len(address))}


class _Nested:
    """An equation whose bodies are walked. It is issued anew, so that they may close over new values."""

    def __init__(self, walker: Walker, eqn: core.JaxprEqn, index: int, outer: BodyRun) -> None:
        self.walker, self.eqn, self.params, self.index, self.outer = walker, eqn, compat.params_of(eqn), index, outer
        depth = len(outer.address)
        self.feeds = {
            key: value for key, value in outer.feeds.items() if len(key[0]) > depth and key[0][depth][0] == index
        }

    def body(self, args: Sequence[Any], branch: int = 0, **changes: Any) -> tuple[list[Any], Channel]:
        """Walks one of the bodies, and returns its results and taps. `changes` are fields of its `BodyRun`."""
        address = (*self.outer.address, (self.index, branch))
        run = BodyRun(address, **{"iteration": self.outer.iteration, "feeds": self.feeds, **changes})
        body = compat.bodies(self.eqn)[branch]
        return self.walker.run(body, args[: len(body.jaxpr.invars)], run), run.taps


# The rules. Each gets an opened equation and its operands, and returns its results and the taps from its bodies.


def _function(nested: _Nested, args: list[Any]) -> tuple[list[Any], Channel]:
    def body(*args: Any) -> Any:
        return nested.body(args)

    body.__name__ = body.__qualname__ = compat.function_name(nested.eqn)
    return jax.jit(body)(*args)


def _custom(nested: _Nested, args: list[Any]) -> tuple[list[Any], Channel]:
    """Opens a function with a derivative rule, which cannot be issued anew with that rule.

    If its body is edited, the results get a guard. If it is only watched, it runs twice: walked for the taps, and as it
    was for the results.
    """
    eqn, name = nested.eqn, compat.function_name(nested.eqn)
    if (nested.outer.address, nested.index) in nested.walker.rewritten:
        outputs, taps = _function(nested, args)
        return [guard_p.bind(output, function=name) for output in outputs], taps
    if nested.feeds:
        raise YaxError(
            f"`{name}` has a derivative rule of its own, so nothing inside it has a gradient. Select `{name}` itself."
        )
    _, taps = nested.body(args)
    return list(compat.bind(eqn, args)), taps


def _opaque(nested: _Nested, _: list[Any]) -> tuple[list[Any], Channel]:
    tag = compat.tag_of(nested.eqn)
    raise YaxError(
        f"What `{tag}` does with its body is not known, so values cannot be taken from inside it. "
        f"Select `//{tag}` itself, or leave out what is inside it with `[not(ancestor::{tag})]`."
    )


def _remat(nested: _Nested, args: list[Any]) -> tuple[list[Any], Channel]:
    prevent_cse = nested.params.get("prevent_cse", True)
    prevent_cse = any(prevent_cse) if isinstance(prevent_cse, tuple) else prevent_cse
    return jax.checkpoint(nested.body, prevent_cse=prevent_cse, policy=nested.params["policy"])(args)


def _scan(nested: _Nested, args: list[Any]) -> tuple[list[Any], Channel]:
    consts, carries = compat.scan_layout(nested.eqn)
    length, before = nested.params["length"], nested.outer.iteration

    def step(carry: list[Any], xs: Any) -> tuple[list[Any], Any]:
        index, layer, feeds = xs
        iteration = index if before is None else before * length + index
        outputs, taps = nested.body([*args[:consts], *carry, *layer], iteration=iteration, feeds=feeds)
        return outputs[:carries], (outputs[carries:], taps)

    indices = jnp.arange(length, dtype=jnp.int32) if nested.walker.counts_iterations else None
    xs = (indices, args[consts + carries :], nested.feeds)
    options = {key: nested.params[key] for key in ("length", "reverse", "unroll")}
    carry, (ys, taps) = lax.scan(step, args[consts : consts + carries], xs, **options)
    return [*carry, *ys], taps


def _staged(nested: _Nested, branch: int, consts: list[Any], args: Sequence[Any]) -> tuple[Callable[..., Any], Channel]:
    """Walks a body once. Returns it as a function of `args` that gives its results and taps, and the taps' types."""
    closed, shape = jax.make_jaxpr(lambda *own: nested.body([*consts, *own], branch), return_shape=True)(*args)
    structure: Any = jax.tree.structure(shape)

    def run(*own: Any) -> Any:
        return structure.unflatten(jax.core.eval_jaxpr(closed.jaxpr, closed.consts, *own))

    return run, structure.unflatten(closed.out_avals)[1]


def _cond(nested: _Nested, args: list[Any]) -> tuple[list[Any], Channel]:
    """Opens a `cond`. All branches must return the same types, so each gives zeros for the taps of the others."""
    staged = [_staged(nested, branch, args[1:], ()) for branch in range(len(nested.params["branches"]))]
    avals = {key: aval for _, taps in staged for key, aval in taps.items()}

    def run(body: Callable[[], Any]) -> Any:
        outputs, taps = body()
        absent = {key: aval for key, aval in avals.items() if key not in taps}
        return outputs, {**jax.tree.map(ad.zeros_like_aval, absent), **taps}

    return lax.switch(args[0], [functools.partial(run, body) for body, _ in staged])


def _while(nested: _Nested, args: list[Any]) -> tuple[list[Any], Channel]:
    tested, used = nested.params["cond_nconsts"], nested.params["body_nconsts"]
    consts, first = [args[:tested], args[tested : tested + used]], args[tested + used :]
    if (nested.outer.address, nested.index) in nested.walker.watched:
        return _watched_while(nested, consts, first)

    def test(carry: list[Any]) -> Any:
        return nested.body([*consts[0], *carry], 0)[0][0]

    def step(carry: list[Any]) -> list[Any]:
        # Under vmap there is a predicate for each element, and finished ones keep their carry.
        stepped, _ = nested.body([*consts[1], *carry], 1)
        if not compat.bodies(nested.eqn)[0].jaxpr.outvars[0].aval.shape:
            return stepped
        return keep_finished(test(carry), stepped, carry)

    return lax.while_loop(lambda carry: jnp.any(test(carry)), step, first), {}


def keep_finished(live: Any, stepped: list[Any], carry: list[Any]) -> list[Any]:
    """Returns the next carry of a `while`. Under `vmap`, the elements that are no longer `live` keep their old one."""
    if not jnp.ndim(live):
        return stepped
    axes = tuple(range(live.ndim))
    return [lax.select(lax.broadcast_in_dim(live, new.shape, axes), new, old) for new, old in zip(stepped, carry)]


def _watched_while(nested: _Nested, consts: list[list[Any]], first: list[Any]) -> tuple[list[Any], Channel]:
    """Opens a `while` with taps, which are carried in buffers of `max_steps` rows. Its predicate is a scalar.

    The test moves to the end of a step, so that its taps can be carried too.
    """

    def recording(branch: int) -> tuple[Callable[[list[Any], Any, Channel], tuple[list[Any], Channel]], Channel]:
        """Returns the test (0) or the body (1) as a function that also fills buffers, and those buffers, empty."""
        body, avals = _staged(nested, branch, consts[branch], first)

        def run(carry: list[Any], count: Any, buffers: Channel) -> tuple[list[Any], Channel]:
            outputs, taps = body(*carry)
            return outputs, jax.tree.map(lambda buffer, value: _written(buffer, value, count), buffers, taps)

        blanks = jax.tree.map(ad.zeros_like_aval, avals)
        return run, jax.tree.map(lambda blank: lax.broadcast(blank, (nested.walker.max_steps,)), blanks)

    (test, tests), (body, steps) = recording(0), recording(1)

    def step(state: Any) -> Any:
        _, count, carry, tests, steps = state
        carry, steps = body(carry, count, steps)
        (live,), tests = test(carry, count + 1, tests)
        return live, count + 1, carry, tests, steps

    (live,), tests = test(first, zero := jnp.int32(0), tests)
    _, count, carry, tests, steps = lax.while_loop(lambda state: state[0], step, (live, zero, first, tests, steps))
    addresses = [(*nested.outer.address, (nested.index, branch)) for branch in (0, 1)]
    return carry, {**tests, **steps, (addresses[0], STEPS): count + 1, (addresses[1], STEPS): count}


def _written(buffer: Any, value: Any, index: Any) -> Any:
    """Sets a row of the buffer. Past the end it does nothing, where JAX alone would overwrite the last row."""
    old = lax.dynamic_index_in_dim(buffer, index, keepdims=False)
    return lax.dynamic_update_index_in_dim(buffer, jnp.where(index < len(buffer), value, old), index, 0)


def _shard_map(nested: _Nested, args: list[Any]) -> tuple[list[Any], Channel]:
    """Opens a `shard_map`. Each tap gets a leading axis over the devices, and each feed must have one."""
    params = nested.params
    axes = tuple(name for name in params["mesh"].axis_names if name in params["newly_manual_axes"])

    def body(args: Any, feeds: Channel) -> Any:
        outputs, taps = nested.body(args, feeds=jax.tree.map(lambda x: x[0], feeds))
        return tuple(outputs), jax.tree.map(lambda x: jnp.asarray(x)[None], taps)

    outputs, taps = jax.shard_map(
        body,
        mesh=params["mesh"],
        in_specs=(tuple(params["in_specs"]), jax.P(axes)),
        out_specs=(tuple(params["out_specs"]), jax.P(axes)),
        axis_names=set(axes),
        check_vma=params["check_vma"],
    )(tuple(args), nested.feeds)
    return list(outputs), taps


_RULES = {
    "function_call": _function,
    "remat": _remat,
    "scan": _scan,
    "cond": _cond,
    "while": _while,
    "shard_map": _shard_map,
}

# The identity, but it refuses differentiation: the rule that went with the old body no longer holds.
guard_p = core.Primitive("yax_guard")
guard_p.def_impl(lambda x, **_: x)
guard_p.def_abstract_eval(lambda x, **_: x)
mlir.register_lowering(guard_p, lambda _, x, **__: [x])
batching.defvectorized(guard_p)


def _refuse_jvp(*_: Any, function: str) -> Any:
    raise EditError(
        f"An edit lies inside `{function}`, whose custom derivative rule was written for the old code, so "
        f"the gradient would be wrong. Replace the whole call instead: `sub('//{function}', call(fn), mox)`."
    )


ad.primitive_jvps[guard_p] = _refuse_jvp
