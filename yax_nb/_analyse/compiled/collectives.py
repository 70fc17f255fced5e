"""`collectives`: the transfers between devices that XLA has put into a sharded program.

Most are in no jaxpr, since XLA adds them when it partitions the program. So we read them from the compiled text.
"""

import math
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from yax_nb._analyse.calls import Grads
from yax_nb._analyse.compiled.listing import Instruction, sizes_of
from yax_nb._analyse.compiled.program import Compiled
from yax_nb._query.tables.stamps import stamp
from yax_nb._tree.nodes import Mox
from yax_nb._tree.results import takes_results
from yax_nb._tree.symbols import path_text

if TYPE_CHECKING:
    import pandas as pd

_KINDS = ("all-gather", "all-reduce", "reduce-scatter", "all-to-all", "ragged-all-to-all", "collective-permute")


@takes_results
def collectives(mox: Mox, *, grads: Grads = False, device: str | None = None) -> "pd.DataFrame":
    """Gives a row for each transfer between devices in the compiled program, the most bytes first. It runs nothing.

    `bytes` is the size of the array on one device, before or after, whichever is larger. `axes` are those of the mesh
    that it crosses, and `repeat` is how often a loop makes it. With `grads` the program is the gradient, as in
    `memory`. `device` is a card to compile for, such as "H100".

    >>> list(yax.collectives(mox).columns[:6])
    ['path', 'kind', 'bytes', 'axes', 'phase', 'repeat']
    """
    import pandas as pd

    program = Compiled(mox, grads, device)
    records = [record for each in program.listing.instructions.values() for record in _records(each, program)]
    # Sort by bytes times repeats.
    records.sort(key=lambda record: -record[2] * (record[5] or 1))
    table = pd.DataFrame(records, columns=["path", "kind", "bytes", "axes", "phase", "repeat", "xpath"])
    return stamp(table.astype({"bytes": "int64", "repeat": "Int64"}), mox)


def _records(instruction: Instruction, program: Compiled) -> Iterator[tuple[Any, ...]]:
    """Yields a row for each array that an instruction transfers, and nothing if it is no collective."""
    listing, kind = program.listing, instruction.opcode.removesuffix("-start")
    if kind not in _KINDS:
        return
    groups = _groups(instruction.text, program.mesh.size)
    # It crosses an axis of the mesh if the devices of a group differ along that.
    places = np.unravel_index(groups, program.mesh.axis_sizes)
    axes = tuple(name for name, at in zip(program.mesh.axis_names, places) if (at != at[:, :1]).any())
    loops = (each.text for each in listing.around(instruction) if each.opcode == "while")
    trips = [re.search(r'known_trip_count":\{"n":"(\d+)"', text) for text in loops]
    repeat = math.prod(int(each[1]) for each in trips if each) if all(trips) else None
    sizes = [sum(sizes_of(listing.instructions[name].types)) for name in instruction.operands]
    if kind.endswith("all-to-all"):  # it takes one array in pieces
        sizes = [sum(sizes)]
    for operand, size in zip(instruction.operands, sizes):
        # XLA merges several transfers into one, which has the name of the first. What each one sends tells them apart.
        is_merged = len(sizes) > 1 and listing.instructions[operand].opcode != "parameter"
        node, phase = program.origin(operand if is_merged else instruction.name)
        whole = size * groups.shape[1] if kind == "all-gather" else size
        yield path_text(node._setting.path), kind, whole, axes, phase, repeat, node.xpath


def _groups(text: str, count: int) -> np.ndarray:
    """Returns a row of devices for each group that exchanges data. XLA has three ways to write them."""
    if found := re.search(r"replica_groups=\[([\d,]+)\]<=\[([\d,]+)\](?:T\(([\d,]+)\))?", text):
        shape, sizes, order = map(_numbers, found.groups(""))
        return np.arange(count).reshape(sizes).transpose(order or None).reshape(shape)
    if found := re.search(r"replica_groups=mesh\[([^]]*)\](?:, device_ids=\((.*?)\))? \{([^}]*)\}", text):
        return _groups_in_mesh(found[1], found[2] or "", found[3], count)
    if found := re.search(r"(?:replica_groups|source_target_pairs)=\{\{(.*?)\}\}", text):
        return np.array(list(map(_numbers, found[1].split("},{"))))
    return np.arange(count)[None]


def _groups_in_mesh(mesh: str, order: str, crossed: str, count: int) -> np.ndarray:
    """Reads the form that names a `mesh`, the `order` of its devices, and the axes that are `crossed`."""
    sizes = dict(re.findall(r"'(\w+)'=(\d+)", mesh))
    shape, _, permutation = order.partition("T")
    devices = np.arange(count)
    if permutation:
        devices = devices.reshape(_numbers(shape)).transpose(_numbers(permutation))
    elif shape and "[" not in shape:
        devices = np.array(_numbers(shape))
    axes = [list(sizes).index(name) for name in re.findall(r"'(\w+)'", crossed)]
    devices = np.moveaxis(devices.reshape(list(map(int, sizes.values()))), axes, range(-len(axes), 0))
    return devices.reshape(-1, math.prod(devices.shape[devices.ndim - len(axes) :]))


def _numbers(text: str) -> list[int]:
    return list(map(int, re.findall(r"\d+", text)))
