"""Turns attributes into XML names and texts, which is what queries compare and `dump_xml` writes.

XPath knows only text, while users think in Python values. `spellings` bridges the two, so that `@shape="(2,3)"` finds
the text `(2, 3)`.
"""

import ast
import functools
import math
import re
from typing import Any

import numpy as np

from yax_nb._tree.attributes import plain
from yax_nb._tree.naming import ALIASES
from yax_nb._tree.nodes import Expr

# XML's name characters, less the colon.
_FIRST = (
    "A-Z_a-z\xc0-\xd6\xd8-\xf6\xf8-\u02ff\u0370-\u037d\u037f-\u1fff\u2070-\u218f\u2c00-\u2fef"
    "\u3001-\ud7ff\uf900-\ufdcf\ufdf0-\ufefe\U00010000-\U000effff"
)
_LATER = _FIRST + "0-9.\xb7\u0300-\u036f\\-"
NAME = f"[{_FIRST}][{_LATER}]*"
_NOT_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")
_NUMBER = re.compile(r"[ \t\r\n]*-?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?[ \t\r\n]*")
_PYTHON_LITERAL = re.compile(r"""(?:[-+0-9eE., ()\[\]]|None|True|False|'[^'\\]*'|"[^"\\]*"){1,100}""")
_ALWAYS_TEXT = ("path", "name", "type", "entrypoint")  # a value of these is never read as a number or a bool


@functools.lru_cache(maxsize=4096)
def xml_name(name: str) -> str:
    """Returns `name` with `_` for each character that XML does not allow there."""
    name = re.sub(f"[^{_LATER}]", "_", name)
    return name if re.match(NAME, name) and name != "xmlns" else f"_{name}"


def xml_attrs(node: Expr) -> dict[str, Any]:
    """Returns `node.attrs` under the names that a query uses. In a clash, the changed name gets another `_`."""
    result: dict[str, Any] = {}
    for name, value in node.attrs.items():
        legal = xml_name(name)
        while legal != name and (legal in result or legal in node.attrs):
            legal += "_"
        result[legal] = value
    return result


def text_of(value: Any) -> str:
    """As `str`, but with no exponent, which XPath 1.0 lacks, and no character that XML forbids."""
    if isinstance(value, float):
        return np.format_float_positional(value, trim="0")
    text = str(value)
    return text if text.isprintable() else _NOT_XML.sub(_picture, text)


def _picture(found: re.Match[str]) -> str:
    """Returns Unicode's picture of a control character, or the replacement character for any other."""
    return chr(0x2400 + ord(found[0])) if found[0] < " " else "\ufffd"


def number_of(text: str) -> float:
    """As XPath's `number`, but reads exponents and `inf` too."""
    return float(text) if _NUMBER.fullmatch(text) or text in ("inf", "-inf") else math.nan


def spellings(value: Any, attribute: str | None) -> list[str]:
    """Returns the texts that `attribute` may have if it equals `value` in a Python user's eyes.

    A list or a set means any of its members. So does a tuple, for an attribute that is never a tuple itself.
    """
    is_choice = isinstance(value, tuple) and attribute in (*_ALWAYS_TEXT, "primitive")
    if is_choice or isinstance(value, set | frozenset | list):
        members = [text for member in value for text in spellings(member, attribute)]
        return [*members, text_of(plain(value))]
    value = plain(value)
    texts = [text_of(value)]
    if type(value) is int or (type(value) is float and value.is_integer()):
        texts += [str(int(value)), f"{int(value)}.0"]
    if not isinstance(value, str) or attribute in _ALWAYS_TEXT:
        return texts
    # A string may be another way to write a tag, a bool, a tuple or a float.
    if attribute == "primitive" and value in ALIASES:
        texts.append("function_call")
    if value.lower() in ("true", "false"):
        texts.append(value.capitalize())
    elif _PYTHON_LITERAL.fullmatch(value):
        try:
            meant = plain(ast.literal_eval(value.strip()))
        except (SyntaxError, ValueError, TypeError):
            return texts
        if isinstance(meant, tuple | float):
            texts.append(text_of(meant))
    return texts
