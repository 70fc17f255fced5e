"""Parses XPath 1.0 and our short forms, and says where and why a query is wrong.

lxml could parse XPath, but gives no syntax tree and no place for an error. Beyond the standard, this parser takes
Python's constants, tuples and lists, wildcards in names, `//[...]` for `//*[...]`, and `producers()` and `consumers()`
as steps.
"""

import itertools
import re

from yax_nb._errors import QueryError
from yax_nb._query.language import syntax
from yax_nb._query.language.names import as_matches, names_in, with_commas
from yax_nb._query.language.rewriting import as_xpath
from yax_nb._query.language.syntax import (
    Chain,
    Compare,
    Const,
    Filter,
    FunctionTerm,
    Names,
    Path,
    PathStep,
    Term,
    Union,
    Variable,
)
from yax_nb._query.language.tokens import Lexeme, did_you_mean, mistake, nearest, tokenize

MAX_LENGTH = 10_000
MAX_NESTING = 32
_MOST_REWRITES = 8

# The binary operators, from the loosest to the tightest. `_Parser.expression` calls an index into this a level.
_PRECEDENCE = (("or",), ("and",), ("=", "!="), ("<", "<=", ">", ">="), ("+", "-"), ("*", "div", "mod"))
_EQUALITY, _ORDERING = 2, 3  # the levels that compare
_CLOSERS = {"(": ")", "[": "]"}
_PYTHON_CONSTANTS = {"True": True, "False": False, "None": None}
_WORD_FIXES = {
    "in": 'Compare with a list, as in `@features=[16, 32]`, join comparisons with `or`, or use `contains(@name, "x")`.',
    "is": "Write `=` to compare.",
    **{word: f"Write `{word.lower()}` in lower case." for word in ("AND", "And", "OR", "Or")},
}


def parse(text: str) -> tuple[Term, list[Variable]]:
    """Returns the syntax tree, and the variables in it that must hold nodes.

    A text such as `Block/Dense` is both a list of names and XPath. It becomes `Names`, and the tree decides later.
    """
    if len(text) > MAX_LENGTH:
        raise QueryError(
            f"The query has {len(text):,} characters, and the limit is {MAX_LENGTH:,}. "
            "Pass long values as variables (`$name`), or a list of nodes in place of a long union."
        )
    if not text.strip():
        raise QueryError("The query is empty. Try a layer's name or type, such as `Dense`.")
    names = names_in(text)
    if not names and (query := as_matches(text.strip())):
        raise mistake(text, 0, f"Names take `*` and `?`, and are no regular expressions. Write `{query}`.")
    try:
        term, node_variables = _parsed(text)
        is_value = not any(isinstance(part, PathStep) for part in syntax.parts(term))  # as `1e3` and `True` are
        return (Names(names, (), is_xpath=True), []) if names and not is_value else (term, node_variables)
    except QueryError as error:
        if names:
            left_out = tuple(name[1:].strip() for name in names if name[0] == "!")
            return Names(tuple(name for name in names if name[0] != "!"), left_out, is_xpath=False), []
        # It is neither. Offer a corrected text if one can be found.
        if names_in(listed := with_commas(text)):
            message = f"Names are separated by commas, and `!` leaves one out. Write `{listed}`."
            raise mistake(text, error._at, message) from None
        if not (meant := _meant(text.strip())):
            raise
        raise mistake(text, error._at, meant) from None


def _meant(text: str) -> str | None:
    """Looks for a few rewrites after which `text` parses, and returns a message with their reasons and the result."""
    pending = [[text]]  # each is a text and then the reasons for it; the list grows as it is read, breadth first
    for before, *reasons in itertools.islice(pending, _MOST_REWRITES):
        for reason, new in itertools.islice(as_xpath(before), _MOST_REWRITES):
            try:
                _parsed(new)
                return f"{' '.join(dict.fromkeys([*reasons, reason]))} Write `{new}`."
            except QueryError:
                pending.append([new, *reasons, reason])
    return None


def _parsed(text: str) -> tuple[Term, list[Variable]]:
    """As `parse`, but for XPath alone and with no suggestions."""
    parser = _Parser(text)
    term = parser.expression()
    if parser.token.kind != "end":
        raise parser.unexpected("an operator or the end of the query")
    return term, parser.node_variables


class _Parser:
    """A recursive descent parser. Each method from `expression` on consumes one construct and returns its term."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.tokens = tokenize(text)
        self.index = 0
        self.depth = 0  # limited, so that neither parsing nor evaluation overflows Python's stack
        self.node_variables: list[Variable] = []

    @property
    def token(self) -> Lexeme:
        return self.tokens[self.index]

    def peek(self) -> str:
        """Returns the text of the token after the current one."""
        return self.tokens[min(self.index + 1, len(self.tokens) - 1)].text

    def take(self) -> Lexeme:
        self.index += 1
        return self.tokens[self.index - 1]

    def accept(self, text: str) -> bool:
        """Consumes the current token if it is `text`, and returns whether it was."""
        found = self.token.text == text
        self.index += found
        return found

    def fail(self, token: Lexeme, message: str) -> QueryError:
        return mistake(self.text, token.at, message)

    def unexpected(self, wanted: str) -> QueryError:
        """Returns the error for finding the current token in place of `wanted`."""
        token, previous = self.token, self.tokens[self.index - 1]
        if token.kind == "end":
            return self.fail(token, f"The query ends too soon. Add {wanted}.")
        fix = _WORD_FIXES.get(token.text, "")
        if previous.text == "not":
            fix = "`not` is a function: write `not(...)`."
        elif token.text == "," and not self.depth:
            fix = "Join paths with `|`."
        return self.fail(token, f"Expected {wanted}, but found `{token.text[:40]}`. {fix}".rstrip())

    def deepen(self) -> None:
        self.depth += 1
        if self.depth > MAX_NESTING:
            raise self.fail(
                self.token,
                f"The query nests more than {MAX_NESTING} deep. Split it, and pass the nodes of one part "
                "to the next as a variable.",
            )

    def open(self) -> Lexeme:
        """Consumes an opening bracket, and returns it for `close`."""
        self.deepen()
        return self.take()

    def close(self, opener: Lexeme) -> None:
        closer = _CLOSERS[opener.text]
        if self.token.kind == "end":
            raise self.fail(opener, f"This `{opener.text}` is never closed. Add `{closer}`.")
        if self.token.text == "," and closer == "]":
            raise self.fail(self.token, "Join conditions with `and`, not with a comma.")
        if not self.accept(closer):
            raise self.unexpected(f"an operator or `{closer}`")
        self.depth -= 1

    def need_nodes(self, term: Term, token: Lexeme, user: str) -> None:
        """Refuses a term that gives no nodes to the operator or function `user`. A variable is checked later."""
        kind = syntax.type_of(term)
        if isinstance(term, Variable):
            self.node_variables.append(term)
        elif kind != "nodes":
            fix = "Join conditions with `or`." if user == "`|`" else "Give it a path, such as `//Dense`."
            raise self.fail(token, f"{user} needs nodes, but this is a {kind}. {fix}")

    def expression(self, level: int = 0) -> Term:
        """Parses operands that are joined by the operators of `level` or tighter ones."""
        if level == len(_PRECEDENCE):
            return self.unary()
        operators: list[str] = []
        depth = self.depth
        starts, args = [self.token], [self.expression(level + 1)]
        compares = level in (_EQUALITY, _ORDERING)
        while self.token.text in _PRECEDENCE[level]:
            if compares and operators:
                if operators[-1] in _PRECEDENCE[_ORDERING] and syntax.gives_attributes(args[-1]):
                    raise self.fail(self.token, "Comparisons do not chain. Write `1 < @x and @x < 5`.")
                self.deepen()
            operators.append(self.take().text)
            starts.append(self.token)
            args.append(self.compared() if level == _EQUALITY else self.expression(level + 1))
        self.depth = depth
        if not operators:
            return args[0]
        if operators[0] == "or":
            self.check_alternatives(args, starts)
        if not compares:
            return Chain(tuple(operators), tuple(args))
        term = args[0]
        for operator, right in zip(operators, args[1:]):
            term = Compare(operator, term, right)
        return term

    def compared(self) -> Term:
        """Parses what follows `=` or `!=`. Only there is `[1, 2]` a list, and a bare `true` a constant."""
        if self.token.text == "[":
            opener = self.open()
            return Const(list(self.constants(opener, self.members(opener)[0])))
        if self.token.text in ("true", "false") and self.peek() != "(":
            return Const(self.take().text == "true")
        return self.expression(_ORDERING)

    def check_alternatives(self, args: list[Term], starts: list[Lexeme]) -> None:
        """Refuses `@x=1 or 2`, which is valid XPath but holds for every node."""
        for before, arg, start in zip(args, args[1:], starts[1:]):
            is_literal = isinstance(arg, Const) and start.kind in ("number", "string")
            if is_literal and isinstance(before, Compare) and syntax.gives_attributes(before.left):
                raise self.fail(start, "Each side of `or` is a whole condition. Or list the values: `@x=[1, 2]`.")

    def unary(self) -> Term:
        """Parses a path or a union of paths, with any minus signs before it."""
        signs = 0
        while self.accept("-"):
            signs += 1
        starts, args = [self.token], [self.path()]
        while self.accept("|"):
            starts.append(self.token)
            args.append(self.path())
        term = args[0]
        if len(args) > 1:
            for arg, start in zip(args, starts):
                self.need_nodes(arg, start, "`|`")
            pieces = (self.text[start.at : end.at] for start, end in itertools.pairwise([*starts, self.token]))
            term = Union(tuple(args), tuple(piece.strip().removesuffix("|").strip() for piece in pieces))
        if not signs:
            return term
        if isinstance(term, Const) and syntax.type_of(term) == "number" and term.value:
            return Const(term.value * (-1) ** signs)
        return Chain(("*",), (term, Const((-1) ** signs)))

    def path(self) -> Term:
        """Parses a path, or a value such as `$x` or `(a | b)` with any predicates and steps after it."""
        token = self.token
        if token.text == "/":
            self.take()
            if self.token.text in ("@", "["):  # `/` stands for the root, which alone has attributes
                return Path(syntax.DOCUMENT, self.steps([PathStep("child", "*", self.predicates())], "@"))
            return Path(syntax.DOCUMENT, self.steps([self.step()])) if self.at_step() else syntax.DOCUMENT
        if token.text == "//":
            return Path(syntax.DOCUMENT, self.steps([]))
        base = self.primary()
        if base is None:
            if token.text == "[":
                raise self.fail(token, "A condition needs a path before it. Write `//*[...]`.")
            if not self.at_step():
                raise self.unexpected("a path or a value")
            return Path(None, self.steps([self.step()]))
        if self.token.text in ("[", "/", "//"):
            self.need_nodes(base, token, f"`{self.token.text}`")
        if predicates := self.predicates():
            base = Filter(base, predicates)
        steps = self.steps([])
        return Path(base, steps) if steps else base

    def at_step(self) -> bool:
        return self.token.kind == "name" or self.token.text in ("*", "@", ".", "..")

    def steps(self, steps: list[PathStep], joined: str | None = None) -> tuple[PathStep, ...]:
        """Parses further steps after `steps`. If the token `joined` comes next, it starts one with no slash."""
        if self.token.text == joined:
            steps.append(self.step())
        depth = self.depth
        while self.token.text in ("/", "//"):
            if depth and steps:
                self.deepen()  # inside brackets, `a/b` is evaluated as `a[b]`
            anywhere = self.take().text == "//"
            if anywhere:
                steps.append(PathStep("descendant-or-self", "node()"))
            if self.token.text == "[" or (anywhere and self.token.text in ("", "|", ")", "]")):
                steps.append(PathStep("child", "*", self.predicates()))
            elif self.at_step():
                steps.append(self.step())
            else:
                raise self.unexpected("a name or `*` after the slash")
        self.depth = depth
        return tuple(steps)

    def step(self) -> PathStep:
        if self.token.text in (".", ".."):
            return PathStep("self" if self.take().text == "." else "parent", "node()", self.predicates())
        if self.accept("**"):
            return PathStep("descendant-or-self", "*", self.predicates())
        if self.token.text in syntax.DATAFLOW and self.peek() == "(":
            axis = self.take().text
            self.close(self.open())
            return PathStep(axis, "*", self.predicates())
        axis = "attribute" if self.accept("@") else "child"
        if axis == "child" and self.peek() == "::":
            token = self.take()
            if token.text not in syntax.AXES:
                fix = did_you_mean(nearest(token.text, syntax.AXES)) or f" Use {', '.join(syntax.AXES)}."
                raise self.fail(token, f"There is no axis `{token.text}`.{fix}")
            axis = token.text
            self.take()
        return PathStep(axis, self.node_test(), self.predicates())

    def node_test(self) -> str:
        if self.token.kind != "name" and self.token.text != "*":
            raise self.unexpected("a name or `*`")
        token = self.take()
        if self.token.text != "(":
            return token.text
        if token.text not in syntax.NODE_TYPES:
            fix = f"Conditions go in square brackets: `{token.text}[...]`."
            if token.text in syntax.FUNCTIONS:
                fix = f"Put it around the path, or in a condition: `*[{token.text}(...)]`."
            raise self.fail(token, f"`{token.text}(...)` cannot be a step of a path. {fix}")
        opener = self.open()
        if token.text == "processing-instruction" and self.token.kind == "string":
            self.take()
        self.close(opener)
        return f"{token.text}()"

    def predicates(self) -> tuple[Term, ...]:
        found = []
        while self.token.text == "[":
            opener = self.open()
            found.append(self.expression())
            self.close(opener)
        return tuple(found)

    def primary(self) -> Term | None:
        """Parses a literal, a variable, a call or round brackets. Returns None if none of them comes next."""
        token = self.token
        if token.kind == "number":
            digits = self.take().text.replace("_", "")
            return Const(int(digits) if digits.isdigit() and len(digits) < 100 else float(digits))
        if token.kind == "string":
            return Const(self.take().text[1:-1])
        if token.kind == "variable":
            return Variable(self.take().text[1:], token.at)
        if token.text == "(":
            opener = self.open()
            members, is_tuple = self.members(opener)  # a tuple of constants such as a shape, or else a mere group
            return Const(self.constants(opener, members)) if is_tuple else members[0]
        if token.kind == "name" and self.peek() == "(" and token.text not in syntax.NODE_TYPES:
            return self.call()
        if token.text in _PYTHON_CONSTANTS:
            return Const(_PYTHON_CONSTANTS[self.take().text])
        return None

    def members(self, opener: Lexeme) -> tuple[list[Term], bool]:
        """Parses up to the closing bracket. Returns the terms, and whether they are a collection as in Python."""
        members: list[Term] = []
        closer = _CLOSERS[opener.text]
        is_collection = self.token.text == closer
        while self.token.text != closer and (not members or self.token.kind != "end"):
            members.append(self.expression())
            if not self.accept(","):
                break
            is_collection = True
        self.close(opener)
        return members, is_collection

    def constants(self, opener: Lexeme, members: list[Term]) -> tuple[object, ...]:
        values = tuple(member.value for member in members if isinstance(member, Const))
        if len(values) < len(members):
            raise self.fail(opener, 'A tuple or list holds only constants, as in `(2, "x")`. Join paths with `|`.')
        return values

    def call(self) -> Term:
        """Parses a call of a function, and checks its arguments against `syntax.FUNCTIONS`."""
        token = self.take()
        name = token.text
        if name not in syntax.FUNCTIONS:
            fix = did_you_mean(f"{near}()" for near in nearest(name, syntax.FUNCTIONS))
            fix = fix or f" The functions are {', '.join(sorted(syntax.FUNCTIONS))}."
            raise self.fail(token, f"There is no function `{name}()`.{fix}")
        args: list[Term] = []
        opener, starts = self.open(), []
        while self.token.text not in (")", "") and (not args or self.accept(",")):
            starts.append(self.token)
            args.append(self.expression())
        self.close(opener)
        parameters = syntax.FUNCTIONS[name].parameters
        fewest = sum(parameter[-1] not in "?*" for parameter in parameters)
        if len(args) < fewest or (len(args) > len(parameters) and name != "concat"):
            usage = f"{name}({', '.join(parameters)})"
            raise self.fail(token, f"`{name}` got {len(args)} argument(s). Call it as `{usage}`.")
        for parameter, arg, start in zip(parameters, args, starts):
            if parameter.startswith("nodes"):
                self.need_nodes(arg, start, f"`{name}()`")
            elif parameter == "regex" and isinstance(arg, Const):
                try:
                    regex(str(arg.value))
                except QueryError as error:
                    raise self.fail(start, str(error)) from None
        if name in syntax.DATAFLOW:
            return Path(args[0] if args else None, (PathStep(name, "*"),))
        return Const(name == "true") if name in ("true", "false") else FunctionTerm(name, tuple(args))


def regex(pattern: str) -> re.Pattern[str]:
    """As `re.compile`, but raises `QueryError`."""
    try:
        return re.compile(pattern)
    except (re.error, OverflowError, RecursionError, FutureWarning) as error:
        raise QueryError(
            f"{pattern[:80]!r} is not a regular expression: {error}. Write `.*` for any text, or use `contains()`."
        ) from None
