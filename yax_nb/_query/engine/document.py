"""A tree as XPath sees it: numbered nodes, and their attributes as texts.

Nodes are numbered in preorder. So a subtree is a range of numbers, and sorting gives XPath's document order.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from fnmatch import fnmatchcase
from functools import cache, cached_property, lru_cache
from types import CodeType
from typing import Any

from yax_nb._query.engine.texts import text_of, xml_attrs, xml_name
from yax_nb._query.language.names import ANY_NUMBER, ends_with, parts_of
from yax_nb._query.language.syntax import Names
from yax_nb._tree.attributes import BUILT_IN, RESERVED, UNSHADOWED
from yax_nb._tree.naming import ALIASES, OTHER_NAMES, kind_of
from yax_nb._tree.nodes import Expr, is_module, kept_on_node, walk
from yax_nb._tree.symbols import KeyPath, path_text

# Items sort into document order. 0 is the document node, 1 the root, and an attribute is its node's
# number plus a fraction.
Item = int | float
_SLOTS = 2**16  # the fraction of a node's nth attribute is n / _SLOTS


class Document:
    """The index of one tree or subtree, whose tables are made on first use. Get it from `document_of`."""

    def __init__(self, root: Expr) -> None:
        self.nodes = [root, *walk(root)]  # as a result, the document node stands for the root
        self.numbers = {node: number for number, node in enumerate(self.nodes)}
        self.parents = [0, 0, *(self.numbers[node.parent] for node in self.nodes[2:] if node.parent)]
        self.ends = list(range(1, len(self.nodes) + 1))  # the first number after each subtree
        for number in range(len(self.nodes) - 1, 0, -1):
            parent = self.parents[number]
            self.ends[parent] = max(self.ends[parent], self.ends[number])
        self._names_at = cache(lambda number: tuple(xml_attrs(self.nodes[number])))
        self.called = lru_cache(maxsize=256)(self._called)
        self.texts = cache(self.texts_of)

    @cached_property
    def kinds(self) -> dict[str, list[int]]:
        """Maps each tag, function and module type to its nodes. A tag hides a function or a type of its name."""
        tags, kinds = defaultdict(list), defaultdict(list)
        for number, node in enumerate(self.nodes[1:], 1):
            tags[xml_name(node.tag)].append(number)
            if not node._helper:
                kinds[kind_of(node)].append(number)
        others = {other: kinds[name] for name, other in OTHER_NAMES.items() if name in kinds}
        return {**others, **kinds, **dict.fromkeys(ALIASES, tags.get("function_call", [])), **tags}

    @cached_property
    def _paths(self) -> dict[tuple[str, ...], list[int]]:
        """Maps each path to its modules or, in a model with none, to the equations that read a weight under it."""
        paths, readings = defaultdict(list), self.nodes[0]._root._readings
        for number, node in enumerate(self.nodes[1:], 1):
            if is_module(node):
                paths[_path_of(node)].append(number)
            elif node in readings and not node._setting.added:
                for length in range(len(readings[node].path)):
                    paths[readings[node].path[: length + 1]].append(number)
        return {tuple(parts_of(path_text(path))): numbers for path, numbers in paths.items() if path}

    @cached_property
    def keys(self) -> set[str]:
        """The keys that occur in any path, such as `layers` and `q_proj`."""
        return {key.replace(ANY_NUMBER, "*") for path in self._paths for key in path}

    def named(self, test: str) -> Sequence[int]:
        """Returns the nodes that a name test of XPath means. A tag, a function or a type hides a module's name."""
        return self.kinds[test] if test in self.kinds else self.called(test)

    def _called(self, name: str) -> Sequence[int]:
        """Returns the nodes that a name means alone: modules by type or by path, or else a function or a primitive."""
        parts = parts_of(name)
        found = {number for path in self._paths if ends_with(path, parts, self._paths) for number in self._paths[path]}
        types = {kind for kind in self.class_names if fnmatchcase(kind, name.lstrip("."))}
        modules = (node for node in self.nodes[0]._modules if is_module(node)) if types else ()
        found |= {self.numbers[node] for node in modules if kind_of(node) in types}
        return sorted(found) or self.kinds.get(name, [])

    def listed(self, term: Names) -> list[int]:
        """Returns what the names mean, without those that are left out and all inside those."""
        wanted = {at for name in term.names for at in self.called(name)}
        outside = (range(at, self.ends[at]) for name in term.left_out for at in self.called(name))
        return sorted(wanted.difference(*outside))

    def as_path(self, term: Names) -> list[int]:
        """Returns what the names select as XPath, in which `Block/Dense` is a way down from the root.

        If that is anything, it wins over `listed`.
        """
        if not term.is_xpath:
            return []
        found: set[int] = set()
        for name in term.names:
            level = {1}
            for test in name.split("/"):
                fitting = range(len(self.nodes)) if test == "*" else self.kinds.get(test, ())
                level = {number for number in fitting if self.parents[number] in level}
            found |= level
        return sorted(found)

    @cached_property
    def by_xpath(self) -> dict[str, Expr]:
        return {xpath: node for node, xpath in self.nodes[0]._xpaths.items()}

    @cached_property
    def attribute_names(self) -> list[str]:
        return self.attribute_names_of(self.nodes)

    def attribute_names_of(self, nodes: Iterable[Expr]) -> list[str]:
        """Returns the sorted names of the attributes that any of `nodes` has."""
        # Reading all attributes of a big tree takes seconds. Nodes that agree in this key have the same names.
        samples = {(node.tag, *node._params, *node._setting[1:], node._helper, kind_of(node)): node for node in nodes}
        return sorted({name for node in samples.values() for name in xml_attrs(node)})

    @cached_property
    def class_names(self) -> set[str]:
        """The names of all module classes and their bases, which is what `is-a` can match."""
        types = {node._module_ty for node in self.nodes}
        return {base.__name__ for each in types if each for base in each.__mro__[:-1]}

    @cached_property
    def functions(self) -> dict[str, CodeType]:
        """Maps qualified names to the code of the Python functions that ran when an equation was made."""
        tracebacks = filter(None, (node._traceback for node in self.nodes))
        return {code.co_qualname: code for traceback in tracebacks for code in traceback.raw_frames()[0]}

    def texts_of(self, name: str, nodes: Iterable[Expr] | None = None) -> dict[str, Any]:
        """Maps the texts that an attribute has in `nodes`, or in all nodes, to their values, in order of first use."""
        found = (self.read(self.numbers[node], [name]) for node in (self.nodes if nodes is None else nodes))
        return {text_of(each[name]): each[name] for each in found if each}

    def read(self, item: Item, names: Collection[str]) -> dict[str, Any]:
        """Returns those of these attributes that `item` has."""
        if not self.may_have(item, names):
            return {}
        node, values = self.nodes[int(item)], {}
        for name in names:  # each alone, since working out all that a node has takes far longer
            if name in UNSHADOWED or (name in BUILT_IN and name not in node._params):
                if (value := BUILT_IN[name](node)) is not None:
                    values[name] = value
            elif self.may_have(item, [name]) and name in (attrs := xml_attrs(node)):
                values[name] = attrs[name]
        return values

    def may_have(self, item: Item, names: Collection[str]) -> bool:
        """Returns False if `item` surely has none of these attributes. That is far quicker than reading them."""
        if not item or isinstance(item, float) or not names:
            return False
        if not RESERVED.isdisjoint(names):
            return True
        return not set(map(_stem, names)).isdisjoint(map(_stem, self.nodes[item]._params))

    def attributes(self, item: Item, test: str) -> list[Item]:
        """Returns the items for those attributes of a node that pass the name test."""
        if not self.may_have(item, RESERVED if test in ("*", "node()") else [test]):
            return []
        names = enumerate(self._names_at(int(item)), 1)
        return [item + slot / _SLOTS for slot, name in names if test in (name, "*", "node()")]

    def name(self, item: Item) -> str:
        """Returns what XPath's `name()` gives: the name of an attribute, or the tag of a node."""
        if isinstance(item, float):
            return self._names_at(int(item))[int(item % 1 * _SLOTS) - 1]
        return xml_name(self.nodes[item].tag) if item else ""

    def text(self, item: Item) -> str:
        """Returns XPath's string value, which is empty for a node."""
        return text_of(self.value(item)) if isinstance(item, float) else ""

    def value(self, item: Item) -> Any:
        """Returns what a user gets for `item`: the node, or the Python value of the attribute."""
        node = self.nodes[int(item)]
        if not isinstance(item, float):
            return node
        name = self.name(item)
        return node.attrs[name] if name in node.attrs else xml_attrs(node)[name]


@lru_cache(maxsize=4096)
def _stem(name: str) -> str:
    """Returns a key that is the same for a field's own name and for the name that a query calls it by."""
    return xml_name(name).rpartition("field_")[2].rstrip("_")


def _path_of(module: Expr) -> KeyPath:
    """Returns a module's path, with `ANY_NUMBER` for the number of each rolled block in it.

    A rolled block has the path of the first block of its run, and must not be taken for that one alone.
    """
    path = list(module._setting.path)
    for block in (each for each in (*module._ancestry, module) if each._blocks):
        at = len(block._setting.path) - 1
        path[at] = re.sub(r"[\d#]*$", ANY_NUMBER, str(path[at]), count=1)
    return tuple(path)


@kept_on_node
def document_of(root: Expr) -> Document:
    return Document(root)
