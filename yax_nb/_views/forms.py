"""What the views say of a layer whose kernel a recipe stores in another form, and what they leave out of it."""

from yax_nb._kernels.stored import Stored
from yax_nb._trace.recording import recording_of
from yax_nb._tree.nodes import Expr, is_module, kept_on_node
from yax_nb._tree.symbols import KeyPath


@kept_on_node
def stored_forms(root: Expr) -> dict[KeyPath, list[Stored]]:
    """Returns the forms that store a kernel, by the path of the module that holds it."""
    found: dict[KeyPath, list[Stored]] = {}
    for plan in recording_of(root).program.plans:
        for form in plan.forms:
            if isinstance(form, Stored):
                found.setdefault(form.kernel.path[:-1], []).append(form)
    return found


def form_name(form: Stored) -> str:
    return f"{form.recipe.bits} bits" if form.label == "quantize" else form.label


def form_names(node: Expr) -> list[str]:
    """Returns words such as `4 bits` for a module's own kernels."""
    forms = stored_forms(node._root).get(node._setting.path, []) if is_module(node) else []
    return list(dict.fromkeys(map(form_name, forms)))


def is_decoding(node: Expr) -> bool:
    """Returns whether `node` is the `remat` in which a stored kernel is decoded and used."""
    return node.tag == "remat" and any(child.tag == "optimization_barrier" for child in node.children)
