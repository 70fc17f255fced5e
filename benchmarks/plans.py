"""What XLA plans for an H100. It needs JAX's CUDA plugin and no GPU, and gives no times."""

import math
import time

import jax
import jax.numpy as jnp

import yax_nb as yax
from benchmarks.llama import Llama, large_layers, loss_of, shapes_of
from benchmarks.timing import report
from yax_nb._analyse.compiled.listing import sizes_of
from yax_nb._analyse.compiled.program import Compiled

GIB = 2**30
# Each form with its targets, by the number of tokens.
FORMS = {
    "quantize(8)": (yax.quantize(8), {1: 0.55, 16: 0.55}),
    "quantize(4, group=64)": (yax.quantize(4, 64), {1: 0.35}),
    "nf4()": (yax.nf4(), {1: 0.35}),
}


def bytes_moved(mox, grads=False):
    """What the program's kernels read and write."""
    listing = Compiled(mox, grads, "H100").listing
    kernels = [each for each in listing.members[listing.entry] if each.opcode in ("fusion", "custom-call")]
    arrays = (listing.instructions[name] for each in kernels for name in (each.name, *each.operands))
    return sum(sum(sizes_of(each.types)) for each in arrays)


def products():
    model = large_layers()
    for tokens in (1, 16, 4096):
        x = jax.ShapeDtypeStruct((tokens, 4096), jnp.bfloat16)
        mox = yax.make_mox(model.apply)(jax.eval_shape(model.init, jax.random.key(0), x), x)
        floats = bytes_moved(mox)
        for name, (recipe, targets) in FORMS.items():
            ratio = bytes_moved(yax.sub("//Dense", recipe, mox)) / floats
            report(f"plan: bytes moved / bfloat16's, {name}, {tokens} tokens", ratio, targets.get(tokens))


def peak(what, mox, device):
    rows = yax.memory(mox, peak=True, device=device)
    scratch = rows.attrs["scratch_bytes"]
    report(
        f"plan: peak_bytes / XLA's scratch, {what}",
        rows.peak_bytes.sum() / scratch,
        1.15,
        0.85,
        f"{scratch / GIB:.2f} GiB",
    )
    return rows.attrs["needed_bytes"]


def fitting():
    model = Llama()
    mox, start = yax.make_mox(loss_of(model))(*shapes_of(model, 8192)), time.perf_counter()
    fitted = yax.fit(mox, "8.5 GiB", device="H100")
    seconds = time.perf_counter() - start
    before, after = peak("Llama 1B on an H100", mox, "H100"), peak("the same after fit", fitted, "H100")
    edits = ", ".join(f"{edit.recipe.label} on {len(edit.matches)}" for edit in fitted.edits)
    detail = f"{before / GIB:.1f} to {after / GIB:.2f} GiB in {seconds:.0f} s: {edits}"
    report("plan: Llama 1B's gradient after fit / before", after / before, 8.5 * GIB / before, detail=detail)


def other_cards():
    model = Llama(2, 512, 8192)
    mox = yax.make_mox(loss_of(model))(*shapes_of(model, 2048))
    for device in ("A100", "L4"):
        peak(f"a small Llama on an {device}", mox, device)


def sharded():
    """A kernel that is split along its inputs leaves a sum over 8 cards of the whole result."""
    model, mesh = large_layers(), jax.sharding.AbstractMesh((8,), ("model",), (jax.sharding.AxisType.Auto,))
    x = jax.ShapeDtypeStruct((64, 4096), jnp.bfloat16)

    def split(kernel):
        return kernel.update(
            sharding=jax.NamedSharding(mesh, jax.P(*("model" if n > 4096 else None for n in kernel.shape)))
        )

    mox = yax.make_mox(model.apply)(jax.tree.map(split, jax.eval_shape(model.init, jax.random.key(0), x)), x)
    rows = yax.collectives(mox, device="H100")
    assert rows[["path", "kind", "axes"]].values.tolist() == [["layers_2", "all-reduce", ("model",)]], rows
    report("plan: bytes between 8 H100s / the result's", rows["bytes"].sum() / (2 * math.prod(x.shape)), 2, 1)


def main(*, is_quick=False):
    """With a real card, the time is better spent on that."""
    for part in (products, fitting) if is_quick else (products, sharded, other_cards, fitting):
        part()


if __name__ == "__main__":
    main()
