"""Help with writing a query: near names when it matches nothing, and completions."""

import re
from collections.abc import Iterator
from typing import Any

from yax_nb._query import syntax
from yax_nb._query.document import Document, document_of
from yax_nb._query.syntax import Compare, Const, FunctionTerm, Path, Step
from yax_nb._query.texts import spellings, text_of, xml_attrs
from yax_nb._query.tokens import did_you_mean, nearest
from yax_nb._query.xpath import XPath
from yax_nb._tree.naming import ALIASES, kind_of
from yax_nb._tree.nodes import Expr

MAX_VALUES = 6
_CLOSED_STRING = re.compile(r""""[^"]*"|'[^']*'""")


def no_match_hint(selection: Any, mox: Expr) -> str:
    """Sentences on what a query that matched nothing may have meant, or '' if nothing comes to mind."""

    if not isinstance(selection, str | XPath):
        return ""
    term, document = XPath(selection)._term, document_of(mox)
    hints = list(dict.fromkeys(_hints(term, document)))
    if not hints and isinstance(term, Path) and term.start in (None, syntax.DOCUMENT):
        first = term.steps[0]
        if first.axis == "child" and first.test in document.names and first.test != mox.tag:
            return f"Only `//` searches at every depth. Did you mean `//{str(selection).strip().lstrip('/')}`?"
    return " ".join(hints[:3])


def _hints(term: syntax.Term, document: Document) -> Iterator[str]:
    explained: list[Step] = []
    for part in syntax.parts(term):
        match part:
            case Compare(_, Path(_, (*_, Step("attribute", name))), Path(None, (Step("child", word) as step,))):
                explained.append(step)
                yield f'Text needs quotes: `@{name}="{word}"`.'
            case Compare("=", Path(_, (*_, Step("attribute", name))), Const(value)):
                if name in document.attribute_names:
                    yield from _value_hint(name, value, document)
            case FunctionTerm("is-a", (Const(str() as name),)):
                if name.rpartition(".")[2] not in (classes := _classes(document)):
                    yield f"No module is a `{name}`.{did_you_mean(nearest(name, classes))}"
            case FunctionTerm("is-a", (Path(None, (Step("child", word) as step,)),)):
                explained.append(step)
                yield f'The name needs quotes: `is-a("{word}")`.'
            case Step(predicates=tests) | syntax.Filter(predicates=tests) if any(map(_is_before_the_first, tests)):
                yield "Positions start at `[1]`, and the last is `[last()]`."
            case Step(axis, name) if name != "*" and not name.endswith(")") and part not in explained:
                yield from _name_hint(axis, name, document)


def _is_before_the_first(predicate: syntax.Term) -> bool:
    return isinstance(predicate, Const) and type(predicate.value) is int and predicate.value < 1


def _name_hint(axis: str, name: str, document: Document) -> Iterator[str]:
    if axis == "attribute":
        if name not in document.attribute_names:
            near = nearest(name, document.attribute_names)
            yield f"No node has `@{name}`.{did_you_mean(f'@{each}' for each in near)}"
    elif name not in document.names:
        near = nearest(name.rpartition(".")[2], document.names.keys() - ALIASES)
        in_other_case = [each for each in near if each.lower() == name.lower()]
        if any(node.name == name for node in document.nodes):
            near = [*in_other_case, f'*[@name="{name}"]']
        elif name in document.attribute_names:
            near = [*in_other_case, f"@{name}"]
        if near:
            yield f"Nothing is called `{name}`.{did_you_mean(near)}"


def _value_hint(name: str, value: Any, document: Document) -> Iterator[str]:
    texts = _values(name, document)
    if texts and not set(spellings(value, name)) & set(texts):
        near = nearest(value, texts) if isinstance(value, str) else []
        listed = ", ".join(texts[:MAX_VALUES]) + (", …" if len(texts) > MAX_VALUES else "")
        yield f"No `@{name}` is {value!r}.{did_you_mean(near) or f' It takes: {listed}.'}"
        if isinstance(value, tuple) and set(spellings(list(value), name)) & set(texts):
            yield f"For any of several values, write a list: `@{name}={list(value)}`."


def _values(name: str, document: Document) -> list[str]:
    """The texts of an attribute, in order of first use."""
    if name == "name":
        values: Any = (node.name for node in document.nodes if node.name is not None)
    elif name == "type":
        values = (kind_of(node) for node in document.nodes if node._module_ty)
    else:
        holders = (node for number, node in enumerate(document.nodes) if document.may_have(number, [name]))
        values = (attrs[name] for attrs in map(xml_attrs, holders) if name in attrs)
    return list(dict.fromkeys(map(text_of, values)))


def _classes(document: Document) -> set[str]:
    types = {node._module_ty for node in document.nodes}
    return {base.__name__ for each in types if each for base in each.__mro__[:-1]}


def completions(text_before_cursor: str, mox: Expr) -> list[str]:
    """Whole words for the one being typed: the text after the last `/`, `@`, `[`, quote and so on."""

    document, text = document_of(mox), text_before_cursor
    bare = _CLOSED_STRING.sub("0", text)
    if quoted := re.search(r"""(?:@([\w.-]+)\s*!?=|(is-a)\s*\()\s*["']([^"']*)\Z""", bare):
        attribute, is_a, word = quoted.groups()
        return _starting(word, _classes(document) if is_a else _values(attribute, document))
    before = re.sub(r"[\w.-]*\Z", "", bare[-200:])
    word = bare[-200:][len(before) :]
    if before.endswith("$") or '"' in bare or "'" in bare:
        return []
    if before.endswith(("@", "attribute::")):
        return _starting(word, document.attribute_names)
    names = [name for name in document.names if re.fullmatch(r"[\w.-]+", name) and name not in ALIASES]
    if word and not before.endswith("::"):
        functions = syntax.DATAFLOW if before.endswith("/") else syntax.FUNCTIONS
        names += [*(f"{axis}::" for axis in syntax.AXES), *(f"{name}(" for name in functions)]
    return _starting(word, names)


def _starting(word: str, names: Any) -> list[str]:
    return sorted(name for name in set(names) if name.lower().startswith(word.lower()))
