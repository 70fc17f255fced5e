"""Finds the parts of a query that are valid XPath, but cannot be what was meant.

In `//Dense[features=8]`, for one, XPath looks for a child called `features` and finds none. The `Slip` for that has the
reason "An attribute needs an `@`." and the fix `{"@features": "//Dense[@features=8]"}`.

Slips are found in the syntax tree. But terms do not know their place in the text, so fixes are made by searching the
text, in which `find` shows each string as underscores. A fix may thus be wrong, and `hints.py` tries it out.
"""

import enum
import fnmatch
import inspect
import re
from collections.abc import Iterable, Iterator, Mapping
from types import CodeType
from typing import Any, NamedTuple

from yax_nb._query.engine.document import Document
from yax_nb._query.engine.texts import spellings
from yax_nb._query.language import syntax
from yax_nb._query.language.names import parts_of
from yax_nb._query.language.rewriting import counted_over_all, find, spliced
from yax_nb._query.language.syntax import (
    Chain,
    Compare,
    Const,
    FunctionTerm,
    Names,
    Path,
    PathStep,
    Term,
    Union,
    Variable,
)
from yax_nb._query.language.tokens import nearest
from yax_nb._query.xpath import XPath, nodes_in, run
from yax_nb._tree.attributes import RESERVED
from yax_nb._tree.naming import ALIASES, kind_of, quote

MAX_VALUES, MAX_KINDS = 6, 10
# What the libraries call one thing, and the primitives that stand for functions which leave no node.
_SYNONYMS = tuple(
    names.split()
    for names in (
        "Dense Linear DenseGeneral LinearGeneral FlaxConv1D all-linear",
        "Conv Conv1d Conv2d Conv3d",
        "ConvTranspose ConvTranspose1d ConvTranspose2d ConvTranspose3d",
        "Embed Embedding",
        "MultiHeadDotProductAttention MultiHeadAttention SelfAttention",
        "max_pool MaxPool MaxPool1d MaxPool2d reduce_window_max",
        "avg_pool AvgPool AvgPool1d AvgPool2d reduce_window_sum",
        "matmul dot einsum dot_general",
    )
)
_NAMING = ("name", "path", "type", "primitive", "weight", "scope")  # a value of these is a name, which can be misspelt
_STRING = r"""(?:"_*"|'_*')"""  # a string, as `find` sees it
_TEXT_TESTS = {
    "contains": lambda text, part: part in text,
    "starts-with": str.startswith,
    "ends-with": str.endswith,
    "matches": lambda text, pattern: re.search(pattern, text),
}


class Gravity(enum.IntEnum):
    """How sure it is that a slip is a mistake, which decides how the user is told."""

    HINT = 0  # it is told only if the query matches nothing
    WARNING = 1  # that part matches nothing in the whole tree
    ERROR = 2  # that part cannot be right in any tree


class Slip(NamedTuple):
    """One likely mistake, with the changes that may put it right."""

    gravity: Gravity
    reason: str
    fixes: Mapping[str, str] = {}  # maps each new part to the whole query with that part in it
    otherwise: str = ""  # said if none of those queries works


def slips_in(xpath: XPath, document: Document) -> list[Slip]:
    """Returns the slips in a query, the gravest first."""
    return sorted(_Review(xpath, document).slips(), key=lambda slip: -slip.gravity)


class _Review:
    """Checks one query against one tree. `slips` runs the checks, and the last three methods make the fixes."""

    def __init__(self, xpath: XPath, document: Document) -> None:
        self.xpath, self.text, self.document = xpath, xpath.text.strip(), document
        # The steps that are reported as a missing `@`, `$` or quotes, and so not as unknown names too.
        self.explained: set[Term] = set()

    def slips(self) -> Iterator[Slip]:
        term = self.xpath._term
        if isinstance(term, Names):
            if not self.document.as_path(term):
                yield from self.of_names(term)
            return
        # `misused` goes first, since it tells `missing` which words are explained already.
        found = [slip for part in syntax.parts(term) for slip in (*self.misused(part), *self.missing(part))]
        yield from found or self.empty_arms(term)
        # Python's indices: `[0]`, `[-1]`, `[-2]` and so on.
        for index in find(r"(?<=[\w*\])])\[\s*(0|-\d{1,9})\s*\]", self.text):
            back = -int(index[1])
            new = counted_over_all(self.text, index, {0: "1", 1: "last()"}.get(back, f"last() - {back - 1}"))
            yield Slip(Gravity.WARNING, "Positions start at `[1]`, and the last is `[last()]`.", {new: new})

    def of_names(self, term: Names) -> Iterator[Slip]:
        """Yields the slips in a list of names: unknown ones, and a `!name` inside a node that is selected whole."""
        document = self.document
        yield from (self.unknown_name(name) for name in (*term.names, *term.left_out) if not document.called(name))
        selected = {document.nodes[at] for at in document.listed(term)}
        for name in term.left_out:
            around = (outer for at in document.called(name) for outer in document.nodes[at]._ancestry)
            if outer := next(filter(selected.__contains__, around), None):
                reason = f"`{name}` cannot be left out of {outer.xpath}, which is selected whole."
                yield Slip(Gravity.ERROR, f"{reason} Select the layers inside that instead.")

    def misused(self, part: Term) -> Iterator[Slip]:
        """Yields the errors among the operands and conditions of one part."""
        # A bare word where a value is needed: `@name=dense`.
        values = _values_of(part)
        for at, value in enumerate(values):
            if word := self.word(value):
                attribute = next(filter(None, map(_attribute, values)), None)
                is_text = isinstance(part, FunctionTerm) or (isinstance(part, Compare) and part.operator in ("=", "!="))
                yield self.bare_value(word, attribute, is_first=at == 0, is_text=is_text)
        for predicate in getattr(part, "predicates", ()):
            if syntax.type_of(predicate) != "number":
                yield from (slip for each in _conditions(predicate) for slip in self.condition(each, part))
            elif isinstance(part, PathStep) and part.axis == "attribute":
                yield self.indexed(part.test)
        # Swapped arguments: `contains("proj", @name)`. Only for `matches` is that surely wrong.
        match part:
            case FunctionTerm(name, (Const(), second)) if name in _TEXT_TESTS and _attribute(second):
                fixes = {}
                if pair := next(find(rf"(?<={name}\()\s*({_STRING})\s*,\s*(@[\w.-]+)", self.text), None):
                    swapped = f"{pair[2]}, {self.text[pair.start(1) : pair.end(1)]}"
                    fixes = {swapped: spliced(self.text, pair, swapped)}
                gravity = Gravity.ERROR if name == "matches" else Gravity.HINT
                yield Slip(gravity, f"In `{name}` the attribute comes first.", fixes)

    def missing(self, part: Term) -> Iterator[Slip]:
        """Yields what one part asks for and no node has."""
        document = self.document
        match part:
            case Compare("=" | "!=", left, Const(value)) if name := _attribute(left):
                yield from self.unknown_values(name, value)
            case Compare("=" | "!=", left, Variable(key)) if key in self.xpath.variables and (name := _attribute(left)):
                yield from self.unknown_values(name, self.xpath.variables[key])
            case FunctionTerm(name, (left, Const(str() as piece))) if name in _TEXT_TESTS:
                texts = document.texts(attribute) if (attribute := _attribute(left)) in _NAMING else ()
                if texts and not any(_TEXT_TESTS[name](text, piece) for text in texts):
                    # Try a slash for each dot, escaped or not, that is not the start of `.*` or the like.
                    slashed = re.sub(r"\\\.|\[\.\]|\.(?![*+?{])", "/", piece)
                    reason = f"No `@{attribute}` fits {piece!r}."
                    if attribute in ("path", "weight") and slashed != piece:
                        yield Slip(Gravity.WARNING, f"{reason} Paths use `/`.", self.requoted(piece, [slashed]))
                    else:
                        yield Slip(Gravity.WARNING, reason, self.requoted(piece, nearest(piece, texts)))
            case FunctionTerm("is-a", (Const(str() as name),)) if name.rpartition(".")[2] not in document.class_names:
                fixes = self.requoted(name, nearest(name, document.class_names))
                yield Slip(Gravity.WARNING, f"No module is a `{name}`.", fixes)
            case PathStep(_, name) if name in ("*", *ALIASES) or name.endswith(")") or part in self.explained:
                pass  # a wildcard, a node type, or a word that has its slip already
            case PathStep("attribute", name):
                if name not in RESERVED and name not in document.attribute_names:
                    near = [f"@{each}" for each in nearest(name, document.attribute_names)]
                    yield Slip(Gravity.WARNING, f"No node has `@{name}`.", self.renamed(f"@{name}", near))
            case PathStep(_, name) if not document.named(name):
                yield self.unknown_name(name)

    def empty_arms(self, term: Term) -> Iterator[Slip]:
        """Yields a warning for each side of a `|` that matches nothing, which the other sides would hide."""
        for union in (part for part in syntax.parts(term) if isinstance(part, Union)):
            for arm, text in zip(union.args, union.texts):
                is_alone = union is term or not syntax.uses_context(arm)  # so it can be run on its own
                if is_alone and not run(XPath(f"({text})", **self.xpath.variables), self.document.nodes[1])[1]:
                    fixes = {} if text.startswith(("/", "(", "$", ".")) else self.renamed(text, [f"//{text}"])
                    yield Slip(Gravity.WARNING, f"`{text}` matches nothing.", fixes)

    def word(self, term: Term) -> str | None:
        """Returns the text of a bare word, and notes it as explained. XPath takes it for children, with no value."""
        match term:
            case Path(None, steps) if all(_is_word(step) for step in steps):
                self.explained.update(steps)
                return "/".join(step.test for step in steps)
        return None

    def bare_value(self, word: str, attribute: str | None, is_first: bool, is_text: bool) -> Slip:
        """Returns the slip for a bare word in place of a value. It guesses whether `@`, quotes or `$` are missing.

        `attribute` is the one that the word is compared or combined with, if any. `is_first` says that the word is the
        first operand, and `is_text` that the operation takes text.
        """
        texts = self.document.texts(attribute) if attribute else {}
        is_variable = word in self.xpath._offered
        is_text = is_text and not (texts and all(isinstance(each, int | float) for each in texts.values()))
        is_class = word in self.document.class_names
        if not attribute and not is_class and (is_first or word in self.document.attribute_names):
            return Slip(Gravity.ERROR, "An attribute needs an `@`.", self.renamed(word, [f"@{word}"]))
        operator = r"([=<>(,*+-]\s*|\b(?:div|mod)\s+)"
        if is_class or word in texts or (is_text and not is_variable):
            return Slip(Gravity.ERROR, "Text needs quotes.", self.renamed(word, [f'"{word}"'], after=operator))
        passing = "" if is_variable else f", and `{word}=...` passed with the query"
        return Slip(
            Gravity.ERROR, f"A variable needs a `$`{passing}.", self.renamed(word, [f"${word}"], after=operator)
        )

    def condition(self, term: Term, owner: Term) -> Iterator[Slip]:
        """Yields the slip, if any, in one condition in the brackets of `owner`."""
        document = self.document
        start = r"([\[(]\s*|\b(?:and|or)\s+)"  # what comes before a condition
        match term:
            # `Dense[q_proj]` or `Dense[use_bias]`
            case Path(None, (PathStep("child", word) as step,)) if _is_word(step) and word not in document.kinds:
                own = set(document.named(owner.test)) if isinstance(owner, PathStep) else set()
                named = document.named(word)
                if own and named and own.isdisjoint(document.parents[each] for each in named):
                    new = f'@name="{word}"' if own.intersection(named) else f"ancestor::{word}"
                    fixes = self.renamed(word, [new], after=start)
                    yield Slip(Gravity.ERROR, f"In brackets, `{word}` asks for a child of that name.", fixes)
                elif not named and word in document.attribute_names:
                    self.explained.add(step)
                    new = f"@{word}=True" if False in document.texts(word).values() else f"@{word}"
                    yield Slip(Gravity.ERROR, "An attribute needs an `@`.", self.renamed(word, [new], after=start))
            # `Dense[$names]`
            case Variable(name) if name in self.xpath.variables:
                value = self.xpath.variables[name]
                if isinstance(value, str | list | tuple | set) and value and not nodes_in(value, document.nodes[1]):
                    fixes = self.renamed(f"${name}", [f"@name=${name}"], after=start)
                    yield Slip(Gravity.ERROR, f"`${name}` alone is no condition: it holds for every node.", fixes)
            # `Dense["q_proj"]`. A plain True or False is taken to be meant.
            case _ if all(map(_is_constant, syntax.parts(term))) and not isinstance(getattr(term, "value", 0), bool):
                yield Slip(
                    Gravity.ERROR,
                    "A condition that is a constant holds for every node or for none.",
                    self.conditions_for_text(),
                )

    def conditions_for_text(self) -> dict[str, str]:
        """Returns fixes for a text, or a tuple of texts, that stands alone as a condition."""
        pattern = rf"(?:(?<=\[)|(?<=not\()|(?<=\bor )|(?<=\band ))\s*({_STRING}|\(\s*{_STRING}[^()]*\))"
        if (found := next(find(pattern, self.text), None)) is None:
            return {}
        written = self.text[found.start(1) : found.end(1)]
        candidates = [f"@name={written}", f"contains(@path, {written})"]
        if written[0] != "(" and "@" in written:  # a whole condition, in quotes
            candidates = [written[1:-1]]
        elif written[1:-1] in self.document.attribute_names:
            candidates = [f"@{written[1:-1]}"]
        return {new: spliced(self.text, found, new) for new in candidates}

    def indexed(self, name: str) -> Slip:
        """Returns the slip for `@out_shape[0]=8`, with a regular expression on the tuple's text as its fix."""
        reason = f"`@{name}` is compared as a whole, or as the text of its tuple."
        found = next(find(rf"@{re.escape(name)}\s*\[\s*(-?\d{{1,2}})\s*\]\s*=\s*(\d+)", self.text), None)
        if found is None:
            return Slip(Gravity.ERROR, reason, {}, " For other tests, choose among the rows of a `table`.")
        at, size = int(found[1]), found[2]
        # Skip the sizes before it or, for a negative index, those after it.
        pattern = r"^\(" + r"\d+, " * at + rf"{size}\b" if at >= 0 else rf"\b{size}" + r", \d+" * (-at - 1) + r",?\)"
        new = f'matches(@{name}, "{pattern}")'
        return Slip(Gravity.ERROR, reason, {new: spliced(self.text, found, new)})

    def unknown_name(self, name: str) -> Slip:
        """Returns the slip for a name that nothing in the tree has, with the likeliest names as its fixes."""
        document, reason = self.document, f"Nothing is called `{name}`."
        *before, last = parts_of(name)
        kinds = document.kinds.keys() - ALIASES
        known = kinds | document.keys
        near = nearest(last, known)
        in_other_case = [each for each in near if each.lower() == last.lower()]
        is_xpath = not isinstance(self.xpath._term, Names)
        if is_xpath and name in document.attribute_names:  # `//Dense/features`
            near = [*in_other_case, f"@{name}"]
        elif before and (before[0] in kinds or (is_xpath and last in document.attribute_names)):  # `Block.Dense`
            reason = "Steps are joined by slashes, not by dots."
            head = ("" if is_xpath else "//") + "//".join(before)
            near = [f"{head}/@{last}" if last in document.attribute_names else f"{head}//{last}"]
        elif looped := _without_number(parts_of(name), document):  # `layers.3`, in a scan
            reason += " A scanned or rolled layer is one node for all iterations: select it, and pass `iterations=`."
            near = [looped]
        elif before:  # a dotted name with a wrong part
            near = [each for each in _other_paths(parts_of(name), document) if "." not in each or document.called(each)]
        else:  # one word: misspelt, from another library, or a part of several names
            groups = (names for names in _SYNONYMS if last.lower() in map(str.lower, names))
            synonyms = [each for names in groups for each in names if each in kinds]
            wildcard = [f"*{last}*"] if sum(last in key for key in document.keys) > 1 else []
            near = in_other_case or synonyms or [*wildcard, *filter(document.named, near)]
            if last == "all-linear" and "lm_head" in known:  # as PEFT means it
                near = [", ".join([*synonyms, "!lm_head"])]
            if last == "attention":
                reason += ' `yax.group("attention", mox)` makes such nodes.'
            elif name in document.functions:
                reason += _how_to_group(document.functions[name])
        typed = re.findall(r"[\w.*?@-]+", self.text)
        near = [each for each in near if each not in typed]  # another arm has that one already
        return Slip(Gravity.WARNING, reason, self.renamed(name, near), _kinds_here(document))

    def unknown_values(self, name: str, value: Any) -> Iterator[Slip]:
        """Yields a slip if no node has `@name=value`. In a list of names, each is checked on its own."""
        is_name = name in _NAMING
        if not is_name and name not in self.document.attribute_names:
            return  # `missing` reports the attribute itself
        texts = self.document.texts(name)
        for each in value if is_name and isinstance(value, list | tuple | set) else [value]:
            if texts and isinstance(each, str | int | float | tuple) and texts.keys().isdisjoint(spellings(each, name)):
                reason, fixes = f"No `@{name}` is {each!r}.", {}
                if isinstance(each, str) and re.search(r"[*?]", each):
                    # `=` knows no wildcards. Take the regular expression out of the `(?s:...)` that fnmatch gives.
                    pattern = fnmatch.translate(each.replace(".*", "*"))[4:].rpartition(")")[0]
                    fixes = self.rewritten(name, _STRING, f'matches(@{name}, "^{pattern}$")')
                elif isinstance(each, str):
                    fixes = self.requoted(each, nearest(each, texts))
                elif isinstance(each, tuple) and not texts.keys().isdisjoint(spellings(list(each), name)):
                    reason = f"{reason} For any of several values, write a list."
                    fixes = self.rewritten(name, r"\([^()]*\)", f"@{name}={list(each)}")
                gravity = Gravity.WARNING if is_name else Gravity.HINT
                yield Slip(gravity, reason, fixes, f" It takes: {_some(list(texts), MAX_VALUES)}.")

    def rewritten(self, name: str, value: str, new: str) -> dict[str, str]:
        """Returns the fix that puts `new` in place of the first `@name=value`, where `value` is a pattern."""
        found = next(find(rf"@{re.escape(name)}\s*=\s*{value}", self.text), None)
        return {new: spliced(self.text, found, new)} if found else {}

    def renamed(self, old: str, candidates: Iterable[str], after: str = r"()(?<![\w.@$*-])") -> dict[str, str]:
        """Returns a fix for each candidate, which takes the place of the first whole word `old`.

        The pattern `after` must match just before the word. It has one group, whose text is kept.
        """
        pattern, text = rf"{after}{re.escape(old)}(?![\w.*(-])", self.text
        # The names of a pasted list stand in quotes, where `find` does not look.
        found = re.search(pattern, text) if isinstance(self.xpath._term, Names) else next(find(pattern, text), None)
        if found is None:
            return {}
        return {new: spliced(text, found, text[found.start() : found.end(1)] + new) for new in candidates}

    def requoted(self, old: str, candidates: Iterable[str]) -> dict[str, str]:
        """Returns a fix for each candidate, which takes the place of every string that is just `old`."""
        pieces = re.split(f"""(?:"{re.escape(old)}"|'{re.escape(old)}')""", self.text)
        return {new: quote(new).join(pieces) for new in candidates}


def _is_word(step: PathStep) -> bool:
    """Returns whether a step is written as a bare name."""
    return step.axis == "child" and not step.predicates and step.test != "*" and not step.test.endswith(")")


def _attribute(term: Term) -> str | None:
    """Returns the name of the attribute in which a path ends, and None for any other term."""
    match term:
        case Path(_, (*_, PathStep("attribute", name))):
            return name
    return None


def _values_of(term: Term) -> tuple[Term, ...]:
    """Returns the operands of which `term` takes a text or a number."""
    match term:
        case Compare("=" | "!=", left, Const(bool())) if not isinstance(left, Path) or left.steps[1:]:
            return ()
        case Compare() | Chain(("+" | "-" | "*" | "div" | "mod", *_)):
            return syntax.operands(term)
        case FunctionTerm(name, args) if not {"nodes", "nodes?", "boolean"} & set(syntax.FUNCTIONS[name].parameters):
            return args
    return ()


def _conditions(term: Term) -> Iterator[Term]:
    """Yields what `and`, `or` and `not` combine in a predicate."""
    match term:
        case Chain(("and" | "or", *_), args) | FunctionTerm("not", args):
            yield from (each for arg in args for each in _conditions(arg))
        case _:
            yield term


def _is_constant(term: Term) -> bool:
    """Returns whether a term is constant as long as its operands are."""
    if isinstance(term, FunctionTerm):
        return bool(term.args) and term.name != "is-a"
    return isinstance(term, Const | Compare | Chain)


def _without_number(parts: list[str], document: Document) -> str | None:
    """Returns the name for all iterations of a loop, if this one tries to pick one by its number."""
    dotted = ".".join(parts)
    # Try `layers.3.mlp` as `layers.mlp`, and then as `layers.*.mlp`.
    for name in (re.sub(r"[._]\d+\b|\.\*(?=\.)", "", dotted, count=1), re.sub(r"\d+\b", "*", dotted, count=1)):
        found = document.called(name)
        if found and all("scan" in document.nodes[at]._setting.transforms for at in found):
            return name
    return None


def _other_paths(parts: list[str], document: Document) -> list[str]:
    """Returns names like a dotted one: with its first unknown part changed or left out, or else with gaps."""
    known = document.keys | {key.rpartition("_")[0] for key in document.keys}
    for at, part in enumerate(parts):
        if not part.isdigit() and not fnmatch.filter(known, part):
            candidates = [*([near] for near in nearest(part, document.keys)), []]
            return [".".join([*parts[:at], *new, *parts[at + 1 :]]) for new in candidates]
    return [] if "**" in parts else [".".join([*parts[:-1], "**", parts[-1]])]


def _how_to_group(code: CodeType) -> str:
    """Returns advice for a name that is a Python function of the model, which leaves no node of its own."""
    name, module = code.co_name, getattr(inspect.getmodule(code), "__name__", "__main__")
    importing = "" if module == "__main__" else f", after `from {module} import {name}`"
    return f" It is a plain function. `yax.group({name}, mox)` makes nodes of its calls{importing}."


def _kinds_here(document: Document) -> str:
    """Returns a sentence that lists the tree's module types and functions, or else its primitives."""
    calls = (node for node in document.nodes[2:] if node.tag in ("module_call", "function_call"))
    kinds = list(dict.fromkeys(map(kind_of, sorted(calls, key=lambda node: node._module_ty is None))))
    kinds = [f"`{kind}`" for kind in kinds or map(kind_of, document.nodes[2:]) if kind in document.kinds]
    return f" There are: {_some(list(dict.fromkeys(kinds)), MAX_KINDS)}." if kinds else ""


def _some(texts: list[str], most: int) -> str:
    return ", ".join(texts[:most]) + (", …" if len(texts) > most else "")
