"""Reads and writes safetensors files, one array at a time, with a checksum for each.

Such a file is the length of its header in 8 bytes, the header as JSON, and the bytes of the arrays. The header's
metadata has our checksums, and a *note* for each array whose type the format cannot express: a PRNG key, a weakly typed
array, or a dtype such as `int4`.
"""

import json
import math
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import jax
import jax.numpy as jnp
import numpy as np
from safetensors import SafetensorError, safe_open

from yax_nb._errors import YaxError
from yax_nb._files.documents import damaged
from yax_nb._frameworks.pytrees import is_tracer, on_host
from yax_nb._tree.symbols import is_key

# What safetensors reads into NumPy, with its name there. Any other is stored as its bytes, and named in the metadata.
_CODES = {"bool": "BOOL", "bfloat16": "BF16", "float16": "F16", "float32": "F32", "float64": "F64", "complex64": "C64"}
_CODES |= {f"{kind}{bits}": f"{kind[0].upper()}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)}
# A note is filed under `_NOTE` and the array's name. It is `_KEY` and an implementation, `_WEAK`, or a dtype.
_KEY, _WEAK, _NOTE = "key:", "weak", "type:"
_CHECKSUM = "crc32:"


def dtype_named(name: str) -> np.dtype:
    """Returns the dtype that a file names. Refuses those of objects, strings and dates."""
    if not name.isidentifier() or (dtype := np.dtype(name)).kind in "OSUMm" or not dtype.itemsize:
        raise ValueError(f"{name!r} is no dtype of an array")
    return dtype


def require_values(array: Any, name: str) -> None:
    """Raises unless this process can read all values of the array. `name` is for the message."""
    if isinstance(array, jax.ShapeDtypeStruct) or is_tracer(array):
        raise YaxError(f"{name} is only a shape or a tracer. Call `save` with real arrays, outside `jit`.")
    if isinstance(array, jax.Ref):
        raise YaxError(f"{name} is a `jax.Ref`. Pass its value, `ref[...]`.")
    if isinstance(array, jax.Array) and array.is_deleted():
        raise YaxError(f"{name} has been deleted or donated. Pass what the last training step returned.")
    if isinstance(array, jax.Array) and not (array.is_fully_addressable or array.is_fully_replicated):
        raise YaxError(
            f"{name} is split over several hosts. Replicate it on all of them first: `jax.jit(lambda x: x, "
            "out_shardings=jax.NamedSharding(mesh, jax.P()))(weights)`. Or write the weights with Orbax, and the edits "
            "with `save(folder, edited)`."
        )


def write(file: Path, arrays: Mapping[str, Any], metadata: Mapping[str, str]) -> None:
    """Writes a file with one array on the host at a time. The library's own writer needs them all there at once."""
    stored = {name: _stored(array) for name, array in arrays.items()}
    notes = {_NOTE + name: note for name, (_, _, note) in stored.items() if note}
    notes |= {_CHECKSUM + name: checksum(np.zeros(0)) for name in stored}  # keeps the room for them
    header: dict[str, Any] = {"__metadata__": {**metadata, **notes}}
    names, end = sorted(stored, key=lambda name: -stored[name][0].itemsize), 0  # so that each is aligned
    for name in names:
        dtype, shape, _ = stored[name]
        start, end = end, end + dtype.itemsize * math.prod(shape)
        header[name] = {"dtype": _CODES[dtype.name], "shape": shape, "data_offsets": (start, end)}
    with file.open("wb") as stream:
        # The header is written last, once the checksums are known.
        stream.seek(len(_header(header)))
        for name in names:
            header["__metadata__"][_CHECKSUM + name] = _append(stream, on_host(arrays[name]))
        stream.seek(0)
        stream.write(_header(header))


def _header(header: Mapping[str, Any]) -> bytes:
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


def _append(stream: BinaryIO, data: np.ndarray) -> str:
    """Writes an array, and returns its checksum. As a function, it lets go of that array before the next is fetched."""
    stream.write(data.reshape(-1).view(np.uint8).data)
    return checksum(data)


def checksum(array: Any) -> str:
    return f"{zlib.crc32(on_host(array).reshape(-1).view(np.uint8).data):08x}"


def _stored(array: Any) -> tuple[np.dtype, tuple[int, ...], str]:
    """Returns an array's dtype and shape in the file, and the note on what those leave out, or ''."""
    if is_key(array):
        data = jax.eval_shape(jax.random.key_data, array)
        return data.dtype, data.shape, f"{_KEY}{jax.random.key_impl(array)}"
    if array.dtype.name not in _CODES:
        return np.dtype(np.uint8), (*array.shape, array.dtype.itemsize), array.dtype.name
    return array.dtype, array.shape, _WEAK if getattr(array, "weak_type", False) else ""


class TensorFile(Mapping[str, Any]):
    """An open file. An array is read when it is asked for, into memory of its own."""

    def __init__(self, file: Path, opened: Any) -> None:
        self.file, self._opened, self._names = file, opened, dict.fromkeys(opened.keys())
        self.metadata: dict[str, str] = opened.metadata() or {}
        self.has_checksums = any(key.startswith(_CHECKSUM) for key in self.metadata)

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def shape(self, name: str) -> tuple[int, ...]:
        """Returns the shape that the array will have, without reading it."""
        shape = tuple(self._opened.get_slice(name).get_shape())
        # Keys and raw bytes are stored with one more axis.
        return shape if self.metadata.get(_NOTE + name, _WEAK) == _WEAK else shape[:-1]

    def checksum(self, name: str) -> str:
        return self.metadata.get(_CHECKSUM + name) or checksum(self[name])

    def __getitem__(self, name: str) -> Any:
        if name not in self:
            raise KeyError(name)
        try:
            data = self._opened.get_tensor(name)
            if self.has_checksums and self.metadata.get(_CHECKSUM + name) != checksum(data):
                raise ValueError("its checksum does not match")
            return _restored(data, self.metadata.get(_NOTE + name))
        except (SafetensorError, AttributeError, TypeError, ValueError) as error:
            raise damaged(self.file, f"{name}: {error}") from None


def _restored(data: Any, note: str | None) -> Any:
    """Returns the array that `_stored` described with this note."""
    if note is None:
        return data
    if note == _WEAK:  # an update keeps the weak type, which no public function sets
        weak = jnp.full(data.shape, data.dtype.type(0).item())
        return weak.at[...].set(data) if weak.dtype == data.dtype else data
    if note.startswith(_KEY):
        return jax.random.wrap_key_data(data, impl=note.removeprefix(_KEY))
    return data.view(dtype_named(note)).squeeze(-1)


@contextmanager
def opened(file: Path) -> Iterator[TensorFile]:
    try:
        handle = safe_open(file, "numpy")
    except FileNotFoundError:
        raise YaxError(f"{file} is missing. Copy the whole folder.") from None
    except SafetensorError as error:
        raise damaged(file, error if file.stat().st_size else "it is empty") from None
    with handle:
        yield TensorFile(file, handle)


def placed(array: Any, sharding: jax.sharding.Sharding | None) -> Any:
    """Puts an array on its devices, each of which gets only its own part.

    What JAX would round, as float64 without x64, stays in NumPy.
    """
    if jax.dtypes.canonicalize_dtype(array.dtype, allow_extended_dtype=True) != array.dtype:
        return array
    if isinstance(sharding, jax.NamedSharding) and not isinstance(sharding.mesh, jax.sharding.Mesh):
        sharding = None
    return jax.block_until_ready(jax.device_put(array, sharding))
