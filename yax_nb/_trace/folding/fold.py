"""Folds a marked jaxpr into a tree of nodes.

For each body, `grouping.group` nests the equations by their calls. `TreeBuilder` then walks that as `eval_jaxpr` would,
but with a `Symbol` for each value. Markers make no nodes: they tell a call its arguments and results.

Most special cases here are for differentiation, which drops markers, splits functions, and moves equations out of
loops.
"""

import functools
import math
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from jax.extend import core

from yax_nb._jaxpr import compat
from yax_nb._jaxpr.markers import marker_p
from yax_nb._trace import callsites
from yax_nb._trace.folding.bodies import BodyInstance
from yax_nb._trace.folding.census import Census, check_depth
from yax_nb._trace.folding.grouping import CallEquations, EquationContext, LocatedEquation, group
from yax_nb._trace.folding.spans import JaxprSpan, span_of
from yax_nb._trace.folding.variables import Carried, Holdings, Inputs, as_mapped, view_origin
from yax_nb._trace.frames import CallFrame, Frame, ModuleFrame
from yax_nb._trace.tables import grouped
from yax_nb._tree.nodes import Equation, Expr, Mox
from yax_nb._tree.primitives import VIEWS
from yax_nb._tree.symbols import Origin, Symbol, Var, origin_of, stored_of


class TreeBuilder:
    """Makes the nodes of one jaxpr. After `fold`, `consts` has its constants and `carried` its calls' variables."""

    def __init__(
        self, body: compat.Body, frames: Mapping[str, Frame], inputs: Inputs, census: Census | None = None
    ) -> None:
        self.body, self.frames, self.inputs = body, frames, inputs
        self.consts: dict[Var, Any] = {}
        self.carried: list[Carried] = []
        self._const_symbols: dict[Hashable, Var] = {}  # bodies that close over one array share its symbol
        self._latest: dict[Frame, Carried] = {}  # see `_carried`
        self._born: dict[Symbol, int] = {}  # numbers the symbols in the order in which they were made
        self._census = census or Census(self.body.jaxpr, frames)

    def fold(self, context: EquationContext) -> tuple[list[Expr], list[Symbol]]:
        """Returns the top-level nodes, and the symbols of the jaxpr's results."""
        return self._fold(self.body, self.inputs.symbols, context, (), 1, None)

    def _fold(
        self,
        body: compat.Body,
        operands: Sequence[Symbol],
        context: EquationContext,
        address: compat.BodyAddress,
        depth: int,
        outer: BodyInstance | None,
    ) -> tuple[list[Expr], list[Symbol]]:
        """Returns the nodes and the results of one body, which is given `operands`."""
        env = dict(zip(body.jaxpr.invars, operands, strict=True))
        for var, value in zip(body.jaxpr.constvars, body.consts):
            symbol = env[var] = self._const_symbols.setdefault(compat.identity_of(value), Var(var.aval))
            self.consts[symbol] = value
        scope = BodyInstance(body.jaxpr, address, env, outer)
        nodes = self._members(group(body.jaxpr, context, self.frames), scope, depth)
        return nodes, [scope.read(atom) for atom in body.jaxpr.outvars]

    def _members(self, parent: CallEquations, body: BodyInstance, depth: int) -> list[Expr]:
        """Returns the nodes for what lies directly in a call. Hoisted functions show as their bare primitives."""
        check_depth(depth)
        nodes: list[Expr] = []
        first = len(self._born)
        for member in parent.members:
            if isinstance(member, LocatedEquation):
                if member.eqn.primitive is marker_p:
                    self._marker(member, parent, body, first)
                elif body.is_hoisted(member.eqn):
                    nodes.extend(_primitives(self._equation(member, body, depth)))
                else:
                    nodes.append(self._equation(member, body, depth))
            elif member.frame is None and all(body.is_hoisted(item.eqn) for item in member.items()):
                nodes.extend(self._members(member, body, depth))
            elif member.frame is None:
                nodes.append(self._inlined(member, body, depth))
            else:
                nodes.extend(self._call(member, member.frame, body, depth))
        is_backward = any(node._setting.phase == "backward" for node in nodes)
        return _join_backward(nodes) if is_backward else nodes

    def _new(self, aval: Any, sources: tuple[Symbol, ...] = (), origin: Origin | None = None) -> Var:
        symbol = Var(aval, sources, origin)
        self._born[symbol] = len(self._born)
        return symbol

    def _marker(self, item: LocatedEquation, parent: CallEquations, body: BodyInstance, first: int) -> None:
        """Binds a marker's result, and notes the variables that it carries.

        `first` is the number that the first symbol made inside the call has in `_born`.
        """
        eqn, frame = item.eqn, parent.frame
        symbol, (mapped, *others) = body.read(eqn.invars[0]), eqn.params["mapped"]
        if eqn.params["role"] == "out" and frame is not None:
            if self._born.get(symbol, -1) < first:  # made elsewhere: the call needs a result of its own
                symbol = self._new(symbol.value, (symbol,), origin_of(symbol))
            assert isinstance(symbol, Var)
            symbol._mapped = mapped
        if others and frame in self._latest and item.context.setting.phase == "forward":
            self._latest[frame].marked = list(map(as_mapped, map(body.read, eqn.invars[1:]), others))
        body.env[eqn.outvars[0]] = symbol

    def _call(self, member: CallEquations, frame: CallFrame, body: BodyInstance, depth: int) -> list[Expr]:
        """Returns the node of a recorded call. If these are only leftovers of the call, returns their nodes instead."""
        context = member.context
        forward = context.setting.phase == "forward"
        own = (item.eqn for item in member.members if isinstance(item, LocatedEquation))
        marks = grouped((eqn.params["role"], eqn) for eqn in own if eqn.primitive is marker_p)

        if self._census.is_ghost(frame):
            eqns, nodes = body.jaxpr.eqns, self._members(member, body, depth)
            return [node for node in nodes if self._census.is_live(body.jaxpr, eqns[span_of(node).stop - 1])]
        if forward and marks.keys() <= {"in"} and frame in self._census.returned:
            # Differentiation has hoisted these equations out of the loop where the call is.
            return self._members(member, body, depth)
        if isinstance(frame, ModuleFrame) and frame.variables:
            self._carried(frame, afresh=forward)
        children = self._members(member, body, depth + 1)
        # The markers tell the arguments and results. Where they are missing, the dataflow has to.
        operands = [eqn.invars[0] for eqn in marks["in" if forward else "tangent"]]
        results = [eqn.outvars[0] for eqn in marks["out"]] if forward else []
        if not (forward and marks["in"] and results):
            reads, gives = body.boundary(member)
            if not operands and any(frame.takes.values):
                operands = self._likely_arguments(frame, reads, body)
            results = results if forward else gives
        gated = [hit.action.iterations for hit in frame.hits if hit.action.iterations]
        common: dict[str, Any] = {
            "name": frame.label,
            "arguments": tuple(map(body.read, operands)),
            "outputs": tuple(map(body.read, results)),
            "_setting": context.setting._replace(edited_in=gated[-1]) if gated else context.setting,
            "_function": frame.function,
            "_is_call": True,
            "_locate": lambda: frame.line or callsites.definition(frame.function),
            "_span": JaxprSpan(context, frame, body.address, member.start, member.stop, operands, results),
        }
        if isinstance(frame, ModuleFrame):
            return [self._module(frame, children, common)]
        if frame.is_view and forward and common["arguments"] and common["outputs"]:
            common["outputs"][0]._origin = origin_of(common["arguments"][0])
        if len(children) == 1 and children[0].tag == "function_call" and children[0].name == frame.label:
            children = list(children[0].children)  # `call(gelu)` is one gelu, not two
        common["_is_group"] = frame.is_group
        return [Equation(tag="function_call", prim=None, children=tuple(children), _params={}, **common)]

    def _carried(self, frame: ModuleFrame, afresh: bool = False) -> Carried:
        """Returns the record of a call's variables. With `afresh`, starts a new one if the last is filled in.

        A cached `jit` repeats a call, and each time it may be given other variables.
        """
        if frame not in self._latest or (afresh and self._latest[frame].marked is not None):
            self._latest[frame] = Carried(frame, self.inputs)
            self.carried.append(self._latest[frame])
        return self._latest[frame]

    def _module(self, frame: ModuleFrame, children: list[Expr], common: dict[str, Any]) -> Mox:
        """Returns a module's node. `common` has the fields that a function's node has too."""
        own = self._latest.get(frame) if frame is not frame.top else None
        return Mox(
            tag="module_call",
            children=tuple(children),
            _module_ty=frame.module_ty,
            _blocks=frame.blocks,
            _entrypoint=frame.method,
            in_tree=frame.takes.treedef,
            out_tree=frame.gives.treedef,
            rngs=frame.rngs,
            _params=frame.fields,
            _helper=frame.is_helper,
            _variables=Holdings(self._carried(frame.top), own, frame.path, frame.label),
            **common,
        )

    def _likely_arguments(self, frame: CallFrame, reads: list[Any], body: BodyInstance) -> list[Any]:
        """Guesses a call's arguments among the values that it reads, since differentiation may drop their markers.

        They are matched by dtype and trailing shape, as `vmap` may have added axes. Weights are the last choice.
        """
        found = []
        for value in filter(None, frame.takes.values):
            rank = len(value.shape)
            fitting = (
                atom
                for atom in reads
                if atom.aval.dtype == value.dtype and atom.aval.shape[atom.aval.ndim - rank :] == value.shape
                if atom not in found
            )
            found += sorted(fitting, key=lambda atom: self._is_weight(body.read(atom)))[:1]
        return found

    def _is_weight(self, symbol: Symbol) -> bool:
        """Whether a value comes from inside a container among the traced call's arguments, as weights do."""
        about = self.inputs.about.get(stored_of(symbol))
        return bool(about and len(about.path) > 1)

    def _inlined(self, member: CallEquations, body: BodyInstance, depth: int) -> Equation:
        """Returns the node of a `jax.nn` function that JAX has inlined."""
        assert member.inline is not None
        function, items = member.inline.function, list(member.items())
        children = self._members(member, body, depth + 1)
        while len(children) == 1 and (children[0].name or "").lstrip("_") == function.__name__:
            children = list(children[0].children)  # its private twin, behind a jit or a custom_jvp
        operands, results = body.boundary(member)
        results = [results[index] for index in body.primal(results, range(member.start, member.stop))]
        return Equation(
            tag="function_call",
            name=function.__name__,
            prim=items[0].eqn.primitive if len(items) == 1 else None,
            children=tuple(children),
            arguments=tuple(map(body.read, operands)),
            outputs=tuple(map(body.read, results)),
            _params={},
            _setting=member.context.setting,
            _function=function,
            _locate=functools.partial(callsites.line_in, items[0].eqn.source_info.traceback),
            _span=JaxprSpan(
                member.context, None, body.address, member.start, member.stop, operands, results, items[0].spot
            ),
        )

    def _equation(self, item: LocatedEquation, body: BodyInstance, depth: int) -> Equation:
        """Returns the node of one equation, with the nodes of its bodies as children, and binds its results."""
        index, eqn, context, spot = item
        arguments = tuple(map(body.read, eqn.invars))
        tag, name, function = compat.tag_of(eqn), None, None
        children: Sequence[Expr] = ()
        setting = context.setting
        if tag == "function_call":
            name = compat.function_name(eqn)
            function = callsites.NN_FUNCTIONS.get(name) if compat.is_jaxs(eqn) else None
            children, outputs = self._function_body(item, name, arguments, body, depth)
        elif compat.bodies(eqn):
            children, outputs = self._control_flow(item, tag, arguments, body, depth)
        else:
            is_view = tag in VIEWS and len(eqn.outvars) == 1
            if tag == "dynamic_slice" and eqn.invars[0].aval.ndim == 2 and any(context.owner.modules()):
                # Unless a loop indexes a stack, a module looks a row up in a table, as an embedding does.
                is_view = context.is_looped
            origin = view_origin(eqn, arguments[0]) if is_view else None
            outputs = [self._new(var.aval, (), origin) for var in eqn.outvars]
        body.env.update(zip(eqn.outvars, outputs))
        # A differentiated function also returns residuals, which its node hides.
        shown = body.primal(eqn.outvars) if tag == "function_call" else range(len(outputs))
        if tag == "scan" and setting.repeat is not None:
            setting = setting._replace(repeat=setting.repeat * eqn.params["length"])
        return Equation(
            tag=tag,
            name=name,
            prim=eqn.primitive,
            children=tuple(children),
            arguments=arguments,
            outputs=tuple(outputs[at] for at in shown),
            _params=compat.shown_params(eqn),
            _setting=setting,
            _function=function,
            _locate=functools.partial(callsites.line_in, eqn.source_info.traceback),
            _traceback=eqn.source_info.traceback,
            _span=JaxprSpan(
                context, None, body.address, index, index + 1, eqn.invars, [eqn.outvars[at] for at in shown], spot
            ),
        )

    def _function_body(
        self, item: LocatedEquation, name: str, arguments: Sequence[Symbol], body: BodyInstance, depth: int
    ) -> tuple[Sequence[Expr], list[Symbol]]:
        """Returns the children and the results of a `jit` or of a function with a custom derivative rule."""
        context, primitive = item.context, item.eqn.primitive.name
        setting = context.setting._replace(branch=None)
        if primitive == "jit" and not compat.is_jaxs(item.eqn):
            setting = setting._replace(transforms=(*setting.transforms, "jit"))
        rule = name if compat.has_custom_rule(item.eqn) else context.custom_rule
        inner = context._replace(
            setting=setting, custom_rule=rule, spot=item.spot if compat.is_jaxs(item.eqn) else None
        )
        address = (*body.address, (item.position, 0))
        (given,) = _body_operands(item.eqn, arguments)
        children, outputs = self._fold(compat.bodies(item.eqn)[0], given, inner, address, depth + 1, body)
        if len(children) == 1 and children[0].name == name and not children[0]._is_call:
            return children[0].children, outputs  # relu is a custom_jvp around a jit, both named relu
        return children, outputs

    def _control_flow(
        self, item: LocatedEquation, tag: str, arguments: Sequence[Symbol], body: BodyInstance, depth: int
    ) -> tuple[list[Expr], list[Symbol]]:
        """Folds the bodies of a loop, a branch, a `remat`, a `shard_map` or an opaque primitive."""
        eqn, bodies = item.eqn, compat.bodies(item.eqn)
        context = _context_inside(eqn, item.context)
        children: list[Expr] = []
        carries: list[Sequence[Var]] = []
        results = []
        for branch, (inner, given) in enumerate(zip(bodies, _body_operands(eqn, arguments))):
            if tag in ("scan", "while", "shard_map"):
                entered = [self._enter(var.aval, symbol) for var, symbol in zip(inner.jaxpr.invars, given)]
                carries.append(entered[_carries(eqn)[branch]])
                given = entered
            if len(bodies) > 1:
                context = context._replace(setting=context.setting._replace(branch=branch))
            nodes, outputs = self._fold(
                inner, given, context, (*body.address, (item.position, branch)), depth + 1, body
            )
            children += nodes
            results.append(outputs)
        # Link the results to where they come from. From here on, `outputs` are those of the last body.
        if tag == "remat":
            return children, outputs
        if compat.is_opaque(eqn):  # each result may come from anything
            everything = (*arguments, *(symbol for each in results for symbol in each))
            return children, [self._new(var.aval, everything) for var in eqn.outvars]
        # A carry comes from the loop's operand at first, and from the body's result after that.
        for carry in carries:
            for symbol, output in zip(carry, outputs):
                symbol._sources += (output,)
        sources = zip(*(results if tag == "cond" else [outputs]))
        return children, [self._new(var.aval, source) for var, source in zip(eqn.outvars, sources)]

    def _enter(self, aval: Any, outer: Symbol) -> Var:
        """Returns the symbol by which a loop's or a `shard_map`'s body knows the value `outer`."""
        origin = origin_of(outer)
        if origin and origin.axes and len(origin.axes) > len(getattr(aval, "shape", ())):
            origin = origin._replace(axes=origin.axes[1:])  # one layer of a stack
        return self._new(aval, (outer,), origin)


def _body_operands(eqn: core.JaxprEqn, arguments: Sequence[Symbol]) -> list[Sequence[Symbol]]:
    """Returns what each body is given. Where that is not known, each of its arguments may come from any operand."""
    return [
        [Var(var.aval, tuple(arguments)) for var in body.jaxpr.invars] if at is None else [arguments[i] for i in at]
        for body, at in zip(compat.bodies(eqn), compat.body_operands(eqn))
    ]


def _carries(eqn: core.JaxprEqn) -> list[slice]:
    """Returns, for each body of a loop, which of its arguments the next iteration replaces."""
    match eqn.primitive.name:
        case "scan":
            consts, carries = compat.scan_layout(eqn)
            return [slice(consts, consts + carries)]
        case "while":
            return [slice(eqn.params["cond_nconsts"], None), slice(eqn.params["body_nconsts"], None)]
    return [slice(0)]


def _context_inside(eqn: core.JaxprEqn, context: EquationContext) -> EquationContext:
    """Returns the context of the bodies of an equation that is no call of a function."""
    tag, setting = compat.tag_of(eqn), context.setting
    setting = setting._replace(transforms=(*setting.transforms, tag), branch=None)
    if tag == "scan":
        setting = setting._replace(repeat=None if setting.repeat is None else setting.repeat * eqn.params["length"])
    elif tag == "while":
        setting = setting._replace(repeat=None)
    elif tag == "shard_map":
        sizes = (eqn.params["mesh"].shape[axis] for axis in eqn.params["newly_manual_axes"])
        setting = setting._replace(shards=setting.shards * math.prod(sizes))
    elif compat.is_opaque(eqn):
        context = context._replace(opaque=tag)
        # A sole body that is typed like the equation says what it computes. Any other may run any number of times.
        if len(compat.bodies(eqn)) > 1 or compat.body_operands(eqn)[0] is None:
            setting = setting._replace(repeat=None)
    return context._replace(setting=setting, is_looped=context.is_looped or tag in ("scan", "while"))


def _primitives(node: Expr) -> list[Expr]:
    """Returns the node, or if it is a function, what is in it with all functions opened."""
    return [leaf for child in node.children for leaf in _primitives(child)] if node.tag == "function_call" else [node]


def _join_backward(nodes: list[Expr]) -> list[Expr]:
    """Merges the backward nodes of each call, which recomputation and the transposed pass visit apart."""
    joined: dict[Any, Expr] = {}
    for node in nodes:
        key = span_of(node).frame if node._setting.phase == "backward" and span_of(node).frame else node
        if key in joined:
            children = _join_backward([*joined.pop(key).children, *node.children])
            node = type(node)(**{**vars(node), "children": tuple(children)})
        joined[key] = node
    return list(joined.values())
