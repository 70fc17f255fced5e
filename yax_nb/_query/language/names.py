"""Selections by name, such as `q_proj, v_proj` or `layers.*.mlp`: how they are written, and which paths they mean."""

import re
from collections.abc import Container, Sequence
from fnmatch import fnmatchcase

# Stands for the number in the path of a rolled block. Only a wildcard fits it, since that block is all of its run.
ANY_NUMBER = "#"
# A leading `!` leaves the name out, and a leading `.*` is the `*` of a regular expression.
_NAME = re.compile(r"(?:!\s*)?(?:\.(?=\*))?(?!-)[\w*?-]+(?:[./][\w*?-]+)*")


def names_in(text: str) -> tuple[str, ...]:
    """Returns the names that a text lists, or none if it is something else. A pasted list of strings will do."""
    if "," in text or text.lstrip().startswith("["):
        text = re.sub(r"""["']""", "", text).strip().removeprefix("[").removesuffix("]").rstrip(", \n")
    names = tuple(name.strip() for name in re.split(r"[,|]", text))
    has_words = all(_NAME.fullmatch(name) and re.search(r"[^\W\d]", name) for name in names)
    return names if has_words and not all(name.startswith("!") for name in names) else ()


def with_commas(text: str) -> str:
    """Writes `a b except c` as `a, b, !c`."""
    wanted, *others = re.split(r"(?:^|[\s,|]+)(?:and |but )?(?:(?:except|not|without)\b|-)", text, maxsplit=1)
    left_out = ("!" + name.lstrip("!-") for name in re.findall(r"[^\s,()]+", "".join(others)))
    return ", ".join([*wanted.replace(",", " ").split(), *left_out])


def as_matches(text: str) -> str | None:
    """Returns the XPath for a regular expression on dotted paths, as PEFT takes, or None if the text is not one."""
    if not re.fullmatch(r"[^/@\s\"']+", text) or not re.search(r"^\.\*|\\[.d]|\.\[\d|(?<!\w)\(\w+\|[\w|]+\)", text):
        return None
    pattern = text.replace(r"\.", "[/_]")
    return f'//module_call[not(@helper)][matches(@path, "(^|/)({pattern})$")]'


def parts_of(name: str) -> list[str]:
    """Splits a name at its dots and slashes. Several `**` in a row count as one."""
    return re.split(r"[./]", re.sub(r"(\*\*[./])+", "**.", name.lstrip(".")))


def ends_with(path: tuple[str, ...], parts: Sequence[str], paths: Container[tuple[str, ...]]) -> bool:
    """Returns whether the last keys of `path` fit the `parts` of a name. `**` stands for any number of keys.

    `paths` are those of all modules in the tree.
    """
    if not parts:
        return True
    *before, last = parts
    if last == "**":
        return any(ends_with(path[:length], before, paths) for length in range(len(path) + 1))
    if not path:
        return False
    if fnmatchcase(path[-1], last) and ends_with(path[:-1], before, paths):
        return True
    # Where a list gives the path `layers.0`, some libraries name the module `layers_0`. But `mlp_2` is not in `mlp`.
    stem, _, number = path[-1].rpartition("_")
    is_item = (number.isdigit() or number == ANY_NUMBER) and (*path[:-1], stem) not in paths
    return bool(before) and is_item and fnmatchcase(number, last) and ends_with((*path[:-1], stem), before, paths)
