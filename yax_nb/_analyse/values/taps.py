"""Brings chosen values, or their gradients, out of a recording. Each is reduced where it arises.

Nothing is traced again. A `Walker` evaluates the recording's jaxpr, and a watcher after each chosen node puts its
values among the run's taps. The walker carries those out of loops and branches.

A gradient leaves the other way round: each value goes through a `_probe` with an extra input, a feed, and the probe's
backward rule gives the reduced gradient as that feed's cotangent.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jax.extend import core
from jax.interpreters import ad

from yax_nb._analyse.calls import Grads, is_inexact, objective
from yax_nb._analyse.stepping import OPENED
from yax_nb._errors import YaxError, warn
from yax_nb._frameworks.pytrees import Skeleton
from yax_nb._jaxpr import compat
from yax_nb._jaxpr.compat import BodyAddress
from yax_nb._jaxpr.markers import marker_p
from yax_nb._jaxpr.walker import STEPS, BodyRun, Channel, Walker, last_uses
from yax_nb._trace.folding.spans import span_of
from yax_nb._trace.recording import Recording
from yax_nb._trace.tables import grouped
from yax_nb._tree.nodes import Expr
from yax_nb._tree.symbols import origin_of

Reduce = Callable[[Any], Any]


class LeadingAxis(NamedTuple):
    """Describes a leading axis that control flow puts on a tapped value."""

    tag: str  # `scan`, `while`, or `shard_map`, whose axis runs over the devices
    size: int
    body: BodyAddress


class TapPoint:
    """Locates a node's outputs, or its `inputs`, in the jaxpr, and knows how they make up what it returned or took.

    `atoms` are those values, and `axes` are what the control flow around the node puts in front of them. For a recorded
    call, each output is the result of a marker, whose first operand is the array that the call really made.
    """

    def __init__(self, node: Expr, recording: Recording, max_steps: int, inputs: bool) -> None:
        self.node, self.span, self._recording, self._inputs = node, span_of(node), recording, inputs
        around, self.jaxpr = compat.locate(recording.body, self.span.address)
        if any(compat.tag_of(eqn) == "while" and compat.bodies(eqn)[0].jaxpr.outvars[0].aval.shape for eqn in around):
            raise YaxError(
                f"{node.xpath} is inside a `while` loop under `vmap`, where each example ends at a step of its own. "
                "Trace one example, and apply `jax.vmap` to what `capture` returns, with `max_steps`."
            )
        if closed := [tag for tag in map(compat.tag_of, around) if tag not in (*OPENED, "shard_map")]:
            raise YaxError(
                f"{node.xpath} is inside `{closed[0]}`, which runs as one primitive, so its values cannot be "
                f"collected. Select `//{closed[0]}` itself, or leave out what is inside it with "
                f"`[not(ancestor::{closed[0]})]`."
            )
        bodies = (self.span.address[: depth + 1] for depth in range(len(around)))
        self.axes = [axis for eqn, body in zip(around, bodies) if (axis := _axis(eqn, body, max_steps))]
        self.atoms = list(self.span.operands if inputs else self.span.results)
        eqns = self.jaxpr.eqns[self.span.start : self.span.stop]
        self._made = {var: eqn for eqn in eqns for var in eqn.outvars}
        self._gives = self.span.frame.gives if self.span.frame else Skeleton.of(())
        self._is_call = bool(node.parent and self.span.frame and node._setting.phase == "forward")
        if inputs:
            self._require_arguments(eqns)

    def _require_arguments(self, eqns: Sequence[core.JaxprEqn]) -> None:
        """Raises unless each array that the node was called with is known."""
        if self.node.parent is None:
            raise YaxError(
                "The selection includes the root, whose inputs are the arguments that you pass. Leave it out: add "
                "[@ephemeral=false()] to the query."
            )
        if self._is_call and self.span.frame:
            marks = [eqn for eqn in eqns if eqn.primitive is marker_p and eqn.params["role"] == "in"]
            marked = {(eqn.params["index"], id(eqn.invars[0])) for eqn in marks}
            count = sum(value is not None for value in self.span.frame.takes.values)
            if len(self.atoms) != count or not marked.issuperset(enumerate(map(id, self.atoms))):
                raise YaxError(
                    f"Differentiation has dropped the notes that tell the arguments of {self.node.xpath}. Trace the "
                    "function that is differentiated, and capture in that."
                )

    def assemble(self, values: Sequence[Any]) -> Any:
        """Puts one value for each atom into the structure of the node's result. None stands for a static leaf."""
        if self._inputs:
            return self._arguments(values)
        if self.node.parent is None:
            return self._recording.finish([*values, *[None] * (len(self.jaxpr.outvars) - len(values))])
        if not self._is_call:
            return values[0] if len(values) == 1 else tuple(values)
        leaves = [None] * len(self._gives.values)
        for atom, value in zip(self.atoms, values):
            leaves[self._slot(atom)] = value
        return self._gives.treedef.unflatten(leaves)

    def _arguments(self, values: Sequence[Any]) -> tuple[Any, ...]:
        """Returns the positional arguments, and then a dict of the keywords that hold arrays, if any do."""
        if not (self._is_call and self.span.frame):
            return tuple(values)
        takes, found = self.span.frame.takes, iter(values)
        args, kwargs = takes.treedef.unflatten([None if value is None else next(found) for value in takes.values])
        kwargs = {name: value for name, value in kwargs.items() if jax.tree.leaves(value)}
        return (*args, kwargs) if kwargs else tuple(args)

    def _slot(self, atom: Any) -> int:
        """Returns the index of an atom among the leaves of the call's result, which include static ones."""
        slots = [slot for slot, value in enumerate(self._gives.values) if value is not None]
        return slots[self._made[atom].params["index"]]

    def aliases(self, index: int, last_use: Mapping[Any, int], warns: bool = True) -> list[Any]:
        """Returns the variables through which later code reads a result, the first of which holds it.

        Later code may read the marker's result or its operand, and a probe or a replacement has to reach each reader.
        The list is empty if the result has no gradient.
        """
        atom, tell = self.atoms[index], warn if warns else lambda message: None
        if not is_inexact(atom.aval):
            return []
        if not self._is_call:
            return [atom]
        operand = self._made[atom].invars[0]
        # A call may return one array several times. `is_marked` says that later code reads it through a marker.
        twins = [other for other in self.atoms if self._made[other].invars[0] is operand]
        is_marked = any(last_use.get(twin, -1) >= self.span.stop for twin in twins)
        # The call did not make this array, so it hands back a constant or an argument.
        if not isinstance(operand, core.Var) or operand not in self._made:
            origin = origin_of(self.node.outputs[index])
            is_constant = origin is None or origin.stored in self._recording.consts
            if isinstance(operand, core.Literal) or (is_constant and not is_marked):
                tell(
                    f"One result of {self.node.xpath} is a constant, which later code may have folded in, so its "
                    "gradient is None."
                )
                return []
            if not any(map(self._is_hidden, twins)) or last_use[operand] < self.span.stop:
                return twins
            tell(
                f"One result of {self.node.xpath} is an argument that it hands back inside an object, so its gradient "
                "counts every later use of that array, the caller's own too."
            )
        elif is_marked and not any(map(self._is_hidden, twins)):
            return twins
        return [*twins, operand]

    def _is_hidden(self, atom: Any) -> bool:
        """Returns whether the result lies in a custom pytree node, which is handed on without its marker."""
        treedef, slot = self._gives.treedef, self._slot(atom)
        while data := treedef.node_data():
            if data[0] not in (list, dict) and not issubclass(data[0], tuple):
                return True
            for treedef in treedef.children():  # noqa: B020
                if slot < treedef.num_leaves:
                    break
                slot -= treedef.num_leaves
        return False


def _axis(eqn: core.JaxprEqn, body: BodyAddress, max_steps: int) -> LeadingAxis | None:
    """Returns the axis that this equation puts on what is tapped in its `body`, if it puts any."""
    match tag := compat.tag_of(eqn):
        case "shard_map":
            return LeadingAxis(
                tag, math.prod(eqn.params["mesh"].shape[n] for n in eqn.params["newly_manual_axes"]), body
            )
        case "scan":
            return LeadingAxis(tag, eqn.params["length"], body)
        case "while":
            return LeadingAxis(tag, max_steps, body)
    return None


class Taps(NamedTuple):
    """Holds what one run of a `Tapped` gives."""

    results: list[Any]  # the recording's own, flat
    values: list[list[Any]]  # for each atom of each site
    # How often each body of a `while` around a site ran, for each index of the axes outside it.
    steps: dict[BodyAddress, Any]


class Tapped:
    """Turns a recording into a function that gives its `Taps`. Those in a `while` have room for `max_steps`."""

    def __init__(
        self,
        recording: Recording,
        nodes: Sequence[Expr],
        reduce: Reduce,
        grads: Grads,
        max_steps: int,
        inputs: bool = False,
    ) -> None:
        self.recording, self.reduce, self.grads, self.max_steps = recording, reduce, grads, max_steps
        self.sites = [TapPoint(node, recording, max_steps, inputs) for node in nodes]
        self.loops = {axis.body for site in self.sites for axis in site.axes if axis.tag == "while"}

    def __call__(self, consts: Sequence[Any], arrays: Sequence[Any]) -> Taps:
        """Runs the recording.

        Constants are arguments, so that `jit` does not copy closed-over weights into the program.
        """
        body = compat.Body(self.recording.body.jaxpr, consts)
        return self._gradients(body, arrays) if self.grads else self._values(body, arrays)

    def _values(self, body: compat.Body, arrays: Sequence[Any]) -> Taps:
        def watch(number: int, run: BodyRun) -> None:
            values = [jnp.asarray(run.read(atom)) for atom in self.sites[number].atoms]
            run.taps[run.address, number] = list(map(self.reduce, values))

        run = BodyRun(())
        results = watch_sites(self.sites, body, arrays, run, watch, self.max_steps)
        values = [run.taps[site.span.address, number] for number, site in enumerate(self.sites)]
        return Taps(results, values, {loop: run.taps[loop, STEPS] for loop in self.loops})

    def _gradients(self, body: compat.Body, arrays: Sequence[Any]) -> Taps:
        """Taps gradients. Each value gets a small extra input, whose cotangent is made to be the reduced gradient."""
        keys: list[list[Any]] = []  # for each atom of each site; None if it has no gradient
        probed: list[Channel] = []  # for each site, the variables that each of its keys stands for
        uses = cache(last_uses)
        for number, site in enumerate(self.sites):
            _require_differentiable(site)
            aliases = [site.aliases(index, uses(site.jaxpr)) for index in range(len(site.atoms))]
            # Results that are the same array share the key of the first.
            keys.append([(site.span.address, (number, aliases.index(atoms))) if atoms else None for atoms in aliases])
            probed.append({key: atoms for key, atoms in zip(keys[-1], aliases) if atoms})
        avals = {key: atoms[0].aval for own in probed for key, atoms in own.items()}
        shapes = {key: jax.eval_shape(self.reduce, _abstract(aval)) for key, aval in avals.items()}

        def watch(number: int, run: BodyRun) -> None:
            for key, atoms in probed[number].items():
                value, run.taps[key] = _probe(self.reduce, jnp.asarray(run.read(atoms[0])), run.feeds[key])
                run.env.update((atom, value) for atom in atoms if isinstance(atom, core.Var))

        def loss(feeds: Channel) -> tuple[Any, list[Any]]:
            run = BodyRun((), feeds=feeds)
            results = watch_sites(self.sites, body, arrays, run, watch, self.max_steps)
            return (objective(self.grads, self.recording.finish(results)), run.taps), results

        def feed(key: Any) -> Any:
            """Returns zeros in the packed form of one reduced gradient, with its site's leading axes."""
            leading = tuple(axis.size for axis in self.sites[key[1][0]].axes)
            return jax.tree.map(partial(_zeros, leading), jax.eval_shape(partial(jax.tree.map, _pack), shapes[key]))

        scalars, pull_back, results = jax.vjp(loss, {key: feed(key) for key in shapes}, has_aux=True)
        (packed,) = pull_back(jax.tree.map(jnp.ones_like, scalars))
        found = {key: jax.tree.map(_unpack, packed[key], shapes[key]) for key in shapes}
        return Taps(results, [[found.get(key) for key in row] for row in keys], {})


def watch_sites(
    sites: Sequence[TapPoint],
    body: compat.Body,
    arrays: Sequence[Any],
    run: BodyRun,
    watch: Callable[[int, BodyRun], None],
    max_steps: int = 1,
) -> list[Any]:
    """Runs the body and returns its results. After each site it calls `watch` with that site's number."""
    inner = [(number, site.span) for number, site in enumerate(sites) if site.node.parent is not None]
    watchers = grouped(((span.address, span.stop - 1), partial(watch, number)) for number, span in reversed(inner))
    Walker(watchers=watchers, max_steps=max_steps).run(body, arrays, run)
    for number, site in enumerate(sites):
        if site.node.parent is None:  # it may have no equation to watch
            watch(number, run)
    return [run.read(atom) for atom in body.jaxpr.outvars]


def _require_differentiable(site: TapPoint) -> None:
    if any(axis.tag == "while" for axis in site.axes):
        raise YaxError(
            f"{site.node.xpath} is inside a `while` loop, which has no backward pass. Leave out what is inside it "
            "with `[not(ancestor::while)]`, or trace a plain call on the tokens that the loop made."
        )
    if rule := site.span.context.custom_rule:
        raise YaxError(
            f"{site.node.xpath} is inside `{rule}`, which has a derivative rule of its own, so no gradient "
            f"passes through it. Select `//{rule}` itself, or leave this node out."
        )


def _abstract(aval: Any) -> jax.ShapeDtypeStruct:
    """Returns a value's shape and dtype, with its sharding if it has a mesh and is not inside `shard_map`."""
    is_explicit = not aval.sharding.mesh.empty and not aval.sharding.mesh.manual_axes
    return jax.ShapeDtypeStruct(aval.shape, aval.dtype, sharding=aval.sharding if is_explicit else None)


def _zeros(leading: tuple[int, ...], like: jax.ShapeDtypeStruct) -> Any:
    """Returns zeros with the shape and sharding of `like`, behind `leading` axes that are not sharded."""
    sharding = like.sharding
    if sharding is not None:
        sharding = sharding.update(spec=jax.P(*[None] * len(leading), *sharding.spec))
    return jnp.zeros((*leading, *like.shape), like.dtype, out_sharding=sharding)


def _probe(reduce: Reduce, x: Any, feed: Any) -> tuple[Any, Any]:
    """Returns `x`, and a scalar whose cotangent makes the backward rule run even if nothing uses `x`.

    That rule hands the gradient of `x` on unchanged, and gives its reduction as the cotangent of `feed`.
    """
    aval, feed_types = jax.typeof(x), jax.tree.map(jax.typeof, feed)

    @jax.custom_vjp
    def probe(x: Any, _: Any) -> tuple[Any, Any]:
        return x, jnp.zeros(())

    def backward(_: None, cotangents: Any) -> tuple[Any, Any]:
        # A zero that is handed on as an array would turn into NaN at an infinite derivative.
        gradient = None if isinstance(cotangents[0], SymbolicZero) else cotangents[0]
        reduced = reduce(ad.zeros_like_aval(aval) if gradient is None else gradient)
        return gradient, jax.tree.map(_vary_as, jax.tree.map(_pack, reduced), feed_types)

    probe.defvjp(lambda x, _: ((x.value, jnp.zeros(())), None), backward, symbolic_zeros=True)
    return probe(x, feed)


def _vary_as(value: Any, aval: Any) -> Any:
    """Casts a cotangent to vary over the same mesh axes as its feed, as `shard_map` demands."""
    missing = aval.mat.varying - jax.typeof(value).mat.varying
    return lax.pcast(value, tuple(missing), to="varying") if missing else value


def _pack(value: Any) -> Any:
    """Returns `value` as floats, which a cotangent has to be.

    Whole numbers travel in pieces that a float holds exactly.
    """
    value = jnp.asarray(value)
    if is_inexact(value):
        return value
    pieces = lax.bitcast_convert_type(value, jnp.uint16) if value.dtype.itemsize > 2 else value
    return pieces.astype(jnp.float32)


def _unpack(packed: Any, like: jax.ShapeDtypeStruct) -> Any:
    """Undoes `_pack`."""
    if is_inexact(like) or like.dtype.itemsize <= 2:
        return packed.astype(like.dtype)
    return lax.bitcast_convert_type(packed.astype(jnp.uint16), like.dtype)
