"""Compiles a Mox or its gradient from shapes alone, with the scopes that tell where each instruction came from.

`memory(peak=True)`, `collectives` and `fit` all start from a `Compiled`.
"""

import functools
import uuid
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
from jax.extend import core

from yax_nb._analyse.calls import Grads, check_grads
from yax_nb._analyse.compiled.cards import card_named, devices_of
from yax_nb._analyse.compiled.listing import Listing, origin_of
from yax_nb._analyse.gradients import gradient_of
from yax_nb._errors import YaxError
from yax_nb._jaxpr import compat
from yax_nb._jaxpr.markers import strip
from yax_nb._trace.folding.spans import span_of
from yax_nb._trace.frames import Frame
from yax_nb._trace.recording import Recording, recording_of
from yax_nb._tree.nodes import Expr, Mox, has_backward_pass, walk
from yax_nb._tree.reading import is_module_or_scope


class Owners:
    """Finds the nodes that have a row in a table by module: module calls, and the scopes that stand for them."""

    def __init__(self, mox: Mox, phase: str = "forward") -> None:
        self.root = mox
        self.calls = [node for node in walk(mox) if is_module_or_scope(node) and node._setting.phase == phase]
        self._by_frame = {span_of(node).frame: node for node in reversed(self.calls)}

    def of(self, frames: Iterable[Frame]) -> Expr:
        """Returns the node of the first of these frames that has one, or else the root."""
        return next((self._by_frame[frame] for frame in frames if frame in self._by_frame), self.root)


def bytes_needed(sizes: Any) -> int:
    """Returns one device's arguments, results and scratch, from a `memory_analysis`."""
    held = sizes.argument_size_in_bytes + sizes.output_size_in_bytes + sizes.temp_size_in_bytes
    return held - sizes.alias_size_in_bytes


class Compiled:
    """Holds XLA's plan for the traced call, or with `grads` for its gradient. A traced training step has its own.

    `needed`, `arguments` and `scratch` are bytes on one device.
    """

    def __init__(self, mox: Mox, grads: Grads, device: str | None) -> None:
        check_grads(grads)
        self.recording = recording = recording_of(mox)
        self.owners, self.mesh = Owners(mox), _mesh_for(recording, device)
        jaxpr = _on_mesh(strip(recording.body.jaxpr, keeps_scopes=True), self.mesh)
        program: Callable[..., Any] = functools.partial(jax.core.eval_jaxpr, jaxpr)
        if has_backward_pass(mox) and callable(grads):
            raise YaxError("This trace has a backward pass of its own. Leave out `grads`.")
        if grads and not has_backward_pass(mox):
            program = gradient_of(recording, jaxpr, grads)
        # JAX's cache on disk ignores scopes, and would hand back a program with those of another trace.
        program.__name__ = f"yax_{uuid.uuid4().hex}"
        consts = [self._shape(jax.typeof(x), getattr(x, "sharding", None)) for x in recording.body.consts]
        arrays = map(self._shape, recording.signature.avals, recording.signature.shardings)
        lowered = jax.jit(program, donate_argnums=_donated(jaxpr)).lower(consts, *arrays)
        # XLA does not look for signals. In a thread of its own it leaves the caller free to be interrupted.
        pool = ThreadPoolExecutor(1)
        future = pool.submit(lowered.compile)
        pool.shutdown(wait=False)
        self._compiled = future.result()
        sizes: Any = self._compiled.memory_analysis()
        self.needed = bytes_needed(sizes)
        self.arguments, self.scratch = sizes.argument_size_in_bytes, sizes.temp_size_in_bytes
        self.device: str = self.mesh.devices.flat[0].device_kind

    def _shape(self, aval: Any, sharding: Any) -> jax.ShapeDtypeStruct:
        """Returns an abstract argument that is sharded as the traced one was, but over this program's mesh."""
        spec = sharding.spec if isinstance(sharding, jax.NamedSharding) else aval.sharding.spec
        placed = jax.NamedSharding(self.mesh, spec)
        return jax.ShapeDtypeStruct(aval.shape, aval.dtype, sharding=placed, weak_type=aval.weak_type)

    @functools.cached_property
    def listing(self) -> Listing:
        return Listing(self._compiled.as_text() or "")

    def origin(self, instruction: str) -> tuple[Expr, str]:
        """Returns the module that answers for an instruction, and the phase."""
        frames, phase = origin_of(self.listing.scopes(instruction), self.recording.frames)
        return self.owners.of(frames), phase


def _mesh_for(recording: Recording, device: str | None) -> jax.sharding.Mesh:
    """Returns the mesh of the traced call, with this machine's devices or those of a card."""
    shardings = [*recording.signature.shardings, *(aval.sharding for aval in recording.signature.avals)]
    meshes = [each.mesh for each in shardings if isinstance(each, jax.NamedSharding)]
    meshes += (mesh for eqn in recording.body.jaxpr.eqns for mesh in _meshes_in(eqn))
    traced = max((mesh for mesh in meshes if not mesh.empty), key=lambda mesh: mesh.size, default=None)
    if device is None and isinstance(traced, jax.sharding.Mesh):
        return traced
    count = traced.size if traced else 1
    devices = jax.devices() if device is None else devices_of(card_named(device), count)
    if len(devices) < count:
        raise YaxError(f'The trace is for {count} devices, and there are {len(devices)}. Pass `device="H100"`.')
    if traced is None:
        return jax.sharding.Mesh(np.array(devices[0]), ())
    return jax.sharding.Mesh(np.reshape(devices[:count], traced.axis_sizes), traced.axis_names, traced.axis_types)


def _meshes_in(eqn: core.JaxprEqn) -> Iterable[Any]:
    """Yields the meshes that an equation, or any in its bodies, names in its params."""
    values = (value for each in (eqn, *compat.equations_in(eqn)) for value in each.params.values())
    return (
        getattr(value, "mesh", value) for value in values if isinstance(value, jax.NamedSharding | jax.sharding.Mesh)
    )


def _on_mesh(jaxpr: core.Jaxpr, mesh: Any) -> Any:
    """Moves the constraints that name real devices to this mesh."""
    done: dict[Any, Any] = {}

    def moved(value: Any) -> Any:
        if isinstance(value, jax.NamedSharding) and isinstance(value.mesh, jax.sharding.Mesh):
            return value.update(mesh=mesh) if value.mesh.shape == mesh.shape else value
        return tuple(map(moved, value)) if type(value) is tuple else value

    def visit(jaxpr: core.Jaxpr) -> Any:
        params = (compat.map_bodies(visit, eqn, done) for eqn in jaxpr.eqns)
        eqns = [eqn.replace(params={k: moved(v) for k, v in own.items()}) for eqn, own in zip(jaxpr.eqns, params)]
        return jaxpr.replace(eqns=eqns)

    return visit(jaxpr) if mesh.axis_names else jaxpr


def _donated(jaxpr: core.Jaxpr) -> Sequence[int]:
    """Returns the places of the arrays that the traced function donates to a `jit`, counted after the constants."""
    pairs = (pair for eqn in jaxpr.eqns for pair in zip(eqn.invars, eqn.params.get("donated_invars", ())))
    donated = {id(atom) for atom, is_donated in pairs if is_donated}
    return [at for at, var in enumerate(jaxpr.invars, 1) if id(var) in donated]
