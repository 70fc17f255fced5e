"""What the tests of the tracer ask of every tree."""

import jax

import yax_nb as yax
from support.checks import assert_tight


def nodes(tree):
    """`tree` and all below it, in document order."""
    found = []
    yax.map_mox(lambda node: found.append(node) or node, tree)
    return found


def tagged(tree, tag):
    return [node for node in nodes(tree) if node.tag == tag]


def modules(tree, phase="forward"):
    return [n for n in nodes(tree) if "type" in n.attrs and n.attrs["phase"] == phase]


def of_type(tree, name, phase="forward"):
    return [node for node in modules(tree, phase) if node.attrs["type"] == name]


def paths(tree, phase="forward"):
    return [node.attrs["path"] for node in modules(tree, phase)]


def matmul_flops(tree):
    return sum(node.attrs["flops"] for node in tagged(tree, "dot_general"))


def count_params(variables):
    return sum(leaf.size for leaf in jax.tree.leaves(variables["params"]))


def stablehlo(fn, *args):
    return jax.jit(lambda *args: fn(*args)).lower(*args).as_text()


def run(fn, *args):
    """As `jit(fn)(*args)`, but with the compiler's optimisations off, which is much quicker."""
    lowered = jax.jit(lambda *args: fn(*args)).lower(*args)
    return lowered.compile({"xla_backend_optimization_level": 0})(*args)


def assert_sound(mox):
    """What holds for every tree, whatever was traced."""
    everything = nodes(mox)
    assert len({node.xpath for node in everything}) == len(everything)
    assert not [node.tag for node in everything if node.tag.startswith("yax_")]
    for node in everything:
        assert all(child.parent is node for child in node.children)
        assert node.attrs.get("num_params", 0) <= mox.attrs.get("num_params", 0)


def assert_same_program(mox, fn, *args, verbatim=True):
    """Without `verbatim` the values are compared, for where JAX orders or shares things differently."""
    if verbatim:
        assert stablehlo(mox, *args) == stablehlo(fn, *args), "the StableHLO differs"
    else:
        assert_tight(run(mox, *args), run(fn, *args))


def traced(fn, *args, verbatim=True):
    """The Mox of a call, once it is seen to be the program that `fn` is."""
    mox = yax.make_mox(fn)(*args)
    assert_same_program(mox, fn, *args, verbatim=verbatim)
    assert_sound(mox)
    return mox
