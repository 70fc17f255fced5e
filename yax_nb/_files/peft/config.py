"""`adapter_config.json`: which modules have an adapter, and of what rank and alpha. Checked against PEFT 0.22."""

import math
import re
import reprlib
import sys
import warnings
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from yax_nb._errors import EditError, YaxError, warn
from yax_nb._files import folders

Test = Callable[[str], bool]  # of a layer's dotted name

MERGE_THERE = "Fold the adapter into the model in PyTorch, with `merge_and_unload()`, and load that model's weights."
# These describe the adapter, or belong to a feature that another field turns on. `fan_in_fan_out` is about the base
# weight: the two matrices have one layout either way.
_INERT = {
    *("auto_mapping", "base_model_name_or_path", "inference_mode", "peft_version", "revision", "task_type"),
    *("eva_config", "fan_in_fan_out", "megatron_core", "qalora_group_size", "runtime_config"),
}
# The fields that switch on a feature of PEFT's, which also says so by how it names a new one. It ignores all others.
_FEATURE = re.compile(
    r"use_\w+|lora_\w+|\w+_config|trainable_token_indices|alora_invocation_tokens|layer_replication"
    r"|target_parameters|ensure_weight_tying"
)
# These say what the tensors are, so a save writes them anew.
_OURS = {
    *("peft_type", "r", "lora_alpha", "rank_pattern", "alpha_pattern"),
    *("use_rslora", "use_dora", "bias", "fan_in_fan_out"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "modules_to_save"),
}
# With any other start, PEFT changes the base weights or the way that the adapter trains.
_PLAIN_STARTS = ("gaussian", "eva", "orthogonal", "nora")


_SECONDS = 1  # for one name, which takes microseconds with any honest pattern
_MOST_COPIES = 64
# Flags and comments could hide a repeat from the count, and recursion takes memory without end.
_UNSUPPORTED = re.compile(r"\(\?(?![:=!]|P<)|\(\*|\\[1-9]|[*+?}]\+")
_REPEAT = re.compile(r"(\)?)(?:\+|\{(\d+))")


def _regex(field: str, pattern: str) -> Test:
    """Returns a test like `re.compile(pattern).fullmatch`, for a pattern that anyone may have written into `field`.

    With `re`, a pattern of twenty characters can take years. The `regex` package has a time limit for a match, but none
    for compiling, where it writes out every round that a repeat must make. So we count those first. If a pattern is
    wrong or too costly, this or the test raises an `EditError`.
    """
    import regex

    def refusal(reason: object) -> EditError:
        return EditError(
            f"In adapter_config.json, `{field}` has the pattern {reprlib.repr(pattern)}, which cannot be read: "
            f"{reason}. Name the modules there one by one."
        )

    if found := _UNSUPPORTED.search(re.sub(r"\\\W", "_", pattern)):
        raise refusal(f"{found[0]!r} is not supported")
    try:
        with warnings.catch_warnings(action="ignore"):
            re.compile(pattern)  # PEFT uses `re`, so what only `regex` can read is a mistake
        if _copies(pattern) > _MOST_COPIES:
            raise ValueError("it has too many repeats")
        compiled = regex.compile(pattern, regex.VERSION0, cache_pattern=False)
    except (re.error, regex.error, ValueError, OverflowError, RecursionError) as error:
        raise refusal(error) from None

    def matches(name: str) -> bool:
        try:
            return bool(compiled.fullmatch(name, timeout=_SECONDS))
        except (TimeoutError, MemoryError):
            raise refusal("it takes too long to match") from None

    return matches


def _copies(pattern: str) -> int:
    """Returns a bound on how often `regex` writes out one part. Repeated groups count as if they were all nested."""
    repeats = [(bracket, int(least or 1) + 1) for bracket, least in _REPEAT.findall(pattern)]
    of_groups = math.prod(copies for bracket, copies in repeats if bracket)
    return of_groups * max((copies for bracket, copies in repeats if not bracket), default=1)


class Scaling(NamedTuple):
    """The first two arguments of `lora`, for one layer."""

    rank: int
    alpha: float


def write(scalings: Mapping[str, Scaling], fan_in_fan_out: bool, whole: list[str], is_dora: bool) -> dict[str, Any]:
    """Returns the config for adapters on these modules and no others. The layers `whole` are saved with all weights."""
    usual = Counter(scalings.values()).most_common(1)[0][0]
    # A list would match by suffix. It would take in other modules, and let PEFT start blank adapters in a model
    # whose names have another prefix.
    targets = {re.escape(name): scaling for name, scaling in scalings.items()}
    return {
        "peft_type": "LORA",
        "task_type": None,
        "base_model_name_or_path": None,
        "inference_mode": True,
        "target_modules": "|".join(targets),
        "r": usual.rank,
        "lora_alpha": _short(usual.alpha),
        "rank_pattern": {f"^{name}": own.rank for name, own in targets.items() if own.rank != usual.rank},
        "alpha_pattern": {f"^{name}": _short(own.alpha) for name, own in targets.items() if own.alpha != usual.alpha},
        "use_dora": is_dora,
        "lora_dropout": 0.0,
        "bias": "none",
        "fan_in_fan_out": fan_in_fan_out,
        "modules_to_save": whole or None,
    }


def kept_fields(folder: Path, names: Collection[str]) -> dict[str, Any]:
    """Returns the fields of a folder's config that still hold when a save with these tensors replaces it."""
    try:
        with folders.opened(folder) as old:
            if not set(old.arrays) <= set(names):
                return {}  # it is another adapter
            # With the very same tensors, the old `modules_to_save` still holds.
            ours = _OURS - {"modules_to_save"} if len(old.arrays) == len(names) else _OURS
            plain = (name for name, x in old.document.items() if name == "lora_dropout" or _is_plain(name, x))
            return {name: old.document[name] for name in plain if name not in ours}
    except YaxError:
        return {}


def _short(number: float) -> float:
    """Returns a whole number as an int, so that JSON has `16` and not `16.0`."""
    return int(number) if float(number).is_integer() else float(number)


class Config:
    """A checked `adapter_config.json`, which answers questions about a layer by its name in PyTorch.

    Each field is taken out as it is read. What is left must be inert or switched off, so that no feature of PEFT's is
    ignored quietly.
    """

    def __init__(self, config: Mapping[str, Any]) -> None:
        self._left = dict(config)
        if (kind := self._left.pop("peft_type", None)) != "LORA":
            raise EditError(f"adapter_config.json has `peft_type` {reprlib.repr(kind)}, and only 'LORA' loads here.")
        self._rank = self._numbers("r", "rank_pattern", _is_rank, "an int of at least 1")
        self._alpha = self._numbers("lora_alpha", "alpha_pattern", _is_number, "a finite number")
        self._is_stabilised = self._take("use_rslora", False, lambda x: isinstance(x, bool), "true or false")
        self.is_dora = self._take("use_dora", False, lambda x: isinstance(x, bool), "true or false")
        self._is_excluded = _names("exclude_modules", self._take("exclude_modules", [], _is_texts, "text or a list"))
        self._is_named = self._targets()
        self._whole = tuple(_listed(self._take("modules_to_save", [], _is_texts, "a list of names")))
        dropout = self._take("lora_dropout", 0, _is_number, "a number")
        if refused := [f"`{name}` is {reprlib.repr(x)}" for name, x in self._left.items() if not _is_plain(name, x)]:
            raise EditError(f"In adapter_config.json {', '.join(refused)}, which `lora` cannot follow. {MERGE_THERE}")
        if dropout:
            warn(
                f"adapter_config.json has `lora_dropout` {dropout}. The adapter computes what it does in PyTorch's "
                "`eval()` mode, also if you train it further. Set the field to 0 to silence this."
            )

    def targets(self, name: str) -> bool:
        """Whether PEFT would give this layer an adapter."""
        return self._is_named(name) and not self._is_excluded(name)

    def saves_whole(self, name: str) -> bool:
        """Whether the layer is, or lies in, a module that PEFT saves with all its weights."""
        return any(f"{ending}." in f"{name}." for ending in self._whole)

    def scaling(self, name: str) -> Scaling:
        rank, alpha = self._rank(name), self._alpha(name)
        # rsLoRA divides alpha by the root of the rank and `lora` by the rank, so alpha makes up for that.
        return Scaling(rank, float(alpha) * (math.sqrt(rank) if self._is_stabilised else 1))

    def _take(self, field: str, default: Any, is_valid: Callable[[Any], bool], wanted: str) -> Any:
        """Takes a field out and checks it. `wanted` describes a valid value, and null stands for an empty default."""
        value = self._left.pop(field, default)
        if value is None and not default:
            return default
        if not is_valid(value):
            raise EditError(f"In adapter_config.json, `{field}` must be {wanted}, not {reprlib.repr(value)}.")
        return value

    def _numbers(self, field: str, exceptions: str, is_valid: Callable[[Any], bool], each: str) -> Callable[[str], Any]:
        """Returns a function that gives a layer's number: that of a pattern in `exceptions`, or else of `field`."""

        def is_table(value: Any) -> bool:
            return isinstance(value, Mapping) and all(map(is_valid, value.values()))

        usual = self._take(field, 8, is_valid, each)
        table = self._take(exceptions, {}, is_table, f"an object with {each} for each pattern")
        tests = [(_tail(exceptions, pattern), value) for pattern, value in table.items()]
        return lambda name: next((value for test, value in tests if test(name)), table.get(name, usual))

    def _targets(self) -> Test:
        """Returns the test for `target_modules`, narrowed to the `layers_to_transform` if there are any."""
        targets = self._take("target_modules", [], _is_texts, "text or a list of names")
        indices = self._take("layers_to_transform", [], _is_indices, "an int or a list of ints")
        lists = self._take("layers_pattern", [], _is_texts, "text or a list of names")
        if isinstance(targets, str) and targets.lower() == "all-linear":
            raise EditError(
                "In adapter_config.json `target_modules` is 'all-linear', which only the PyTorch model can resolve. "
                "Load the adapter with PEFT and save it again, or list the modules in that field."
            )
        is_named, indices = _names("target_modules", targets), _listed(indices)
        if not indices:
            return is_named
        if isinstance(targets, str):
            raise EditError("In adapter_config.json, `layers_to_transform` needs a list in `target_modules`.")
        holders = [_tail("layers_pattern", pattern) for pattern in _listed(lists or [])]
        return lambda name: name in targets or (is_named(name) and _layer_of(name, holders) in indices)


def _is_plain(field: str, value: Any) -> bool:
    """Whether a field with this value leaves the adapter a plain LoRA, and so can be ignored."""
    if field == "init_lora_weights":
        return isinstance(value, bool) or value in _PLAIN_STARTS
    if field == "bias":
        return value == "none"
    is_off = value is None or value is False or value in ([], {})
    return is_off or field in _INERT or not _FEATURE.fullmatch(field)


def _is_rank(value: Any) -> bool:
    return type(value) is int and 1 <= value <= sys.maxsize


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) <= sys.float_info.max


def _is_texts(value: Any) -> bool:
    return all(isinstance(item, str) for item in _listed(value))


def _is_indices(value: Any) -> bool:
    return all(type(item) is int for item in _listed(value))


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _tail(field: str, pattern: str) -> Test:
    """Returns a test of whether the pattern matches a name, or what follows one of its dots."""
    return _regex(field, rf"(.*\.)?({pattern})")


def _names(field: str, value: str | list[str]) -> Test:
    """Returns the test for a field. Text is a pattern for the whole name, and a list has names or their last parts."""
    if isinstance(value, str):
        return _regex(field, value)
    tails = tuple(f".{item}" for item in value)
    return lambda name: f".{name}".endswith(tails)


def _layer_of(name: str, holders: list[Test]) -> int | None:
    """Returns the index of the block that a name lies in, as 3 for `model.layers.3.mlp`, or None.

    That is the first number below a list of layers that passes one of the `holders`. With none given, it is the first
    from the third part on.
    """
    parts = name.split(".")
    numbers = [(".".join(parts[:at]), int(part)) for at, part in enumerate(parts[:-1]) if at and part.isdecimal()]
    holders = holders or [lambda holder: "." in holder]
    return next((number for test in holders for holder, number in numbers if test(holder)), None)
