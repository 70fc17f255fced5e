"""`fake_quantize`."""

from collections.abc import Mapping

from yax_nb._edit.draft import Draft
from yax_nb._edit.records import Recipe, require_module
from yax_nb._errors import EditError
from yax_nb._kernels.finding import applied, but_tables, kernels_in, notice_others, with_initialising
from yax_nb._kernels.rounding import NO_KERNEL, Rounding
from yax_nb._trace.frames import Action
from yax_nb._tree.naming import kind_of
from yax_nb._tree.nodes import Expr

_WHICH = "It rounds what reaches a matrix product or a convolution, and an embedding where that is selected by itself."


class _FakeQuantize(Recipe):
    label = "fake_quantize"
    bits: int

    def actions(self, node: Expr, draft: Draft) -> Mapping[Expr, Action]:
        module = applied(require_module(node, self.label), draft)
        if not (found := but_tables(kernels_in(module, draft))):
            raise EditError(f"{kind_of(node)} at {node.xpath} has no kernel to quantize: {NO_KERNEL}")
        notice_others(self.label, module, [each.kernel for each in found], _WHICH, draft)
        takes_tables = found[0].kernel.is_table
        action = draft.once((Rounding, self.bits, takes_tables), lambda: Rounding(self.bits, takes_tables))
        action.kernels += [each.kernel for each in found]
        # A kernel that is stored in another form is seen only where it is restored.
        places = [at for each in found for at in (each.holders if each.is_stored else [module])]
        return with_initialising(dict.fromkeys(places, action), draft)


def fake_quantize(bits: int = 8) -> Recipe:
    """Rounds the module's kernels to `bits` signed bits, with a scale for each output channel.

    The gradient passes straight through, and the stored weights stay as they are.

    >>> rounded = yax.sub("//Dense", yax.fake_quantize(8), mox)
    >>> bool(jnp.allclose(rounded(variables, x), mox(variables, x), atol=0.05))
    True
    """
    if not isinstance(bits, int) or not 2 <= bits <= 24:
        raise EditError(f"`bits` is an int from 2 to 24, not {bits!r}.")
    return _FakeQuantize(bits)
