"""Each operation does one thing through yax_nb's public API, and asserts that an oracle agrees."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import yax_nb as yax
from interop import oracles
from interop.oracles import assert_same, distance, flat, nested

OPERATIONS = {}


def operation(check):
    OPERATIONS[check.__name__] = check
    return check


class NotApplicable(Exception):
    pass


class Subject:
    """A model with weights, its trace, and its own results, which the operations share."""

    def __init__(self, build):
        self.build, self.model = build, build()
        self.params, self.inputs = oracles.random_params(self.model.shapes), self.model.inputs
        self.decodes = self.model.scores is not None
        self.blocks = " | ".join(f"//{name}[not(@helper)]" for name in self.model.blocks)

    @functools.cached_property
    def mox(self):
        return yax.make_mox(self.model.run)(self.params, self.inputs)

    @functools.cached_property
    def reference(self):
        return oracles.compiled(self.model.run, self.params, self.inputs, gradients=not self.decodes)

    @functools.cached_property
    def expected(self):
        return self.reference(self.params, self.inputs)

    def results(self, fn, weights=None):
        """The result of `fn` and, unless that is tokens, the gradients of all its weights."""
        args = (self.params if weights is None else weights, self.inputs)
        return oracles.compiled(fn, *args, gradients=not self.decodes)(*args)

    def assert_edited(self, actual, expected):
        assert distance(expected[0], self.expected[0]) > 0.01, "the oracle cannot tell this edit from none"
        assert_same(actual[0], expected[0])
        if not self.decodes:
            assert_same(actual[1], expected[1])


@operation
def trace(s):
    calls = yax.query("//module_call[@ephemeral='false'][@entrypoint='__call__']", s.mox)
    expected = oracles.module_calls(s.model.run, s.params, s.inputs)
    assert [node.attrs["type"] for node in calls] == [name for name, _ in expected]
    # Flax has no path for the outermost module of an `apply`, such as a tied head.
    paths = [path for _, path in expected]
    assert [path and node.attrs["path"] for node, path in zip(calls, paths)] == paths
    products = yax.query(" | ".join(f"//{name}" for name in oracles.PRODUCTS), s.mox, missing_ok=True)
    assert len(products) == oracles.products(s.model.run, s.params, s.inputs).total()


@operation
def values(s):
    assert_same(jax.jit(s.mox)(s.params, s.inputs), s.expected[0])
    one = jax.tree.map(lambda array: array[1:2], s.inputs)  # another batch size traces again
    assert_same(jax.jit(s.mox)(s.params, one), s.expected[0][1:2])


@operation
def gradients(s):
    if s.decodes:
        raise NotApplicable
    assert_same(s.results(s.mox)[1], s.expected[1])


@operation
def counts(s):
    for name, count in s.model.blocks.items():
        blocks = yax.query(f"//{name}[not(@helper)]", s.mox)
        paths = [node.attrs["path"] for node in blocks]
        # Decoding first calls a block in an `init`, for its cache. The weights of that call count for nothing.
        assert len(set(paths) if s.decodes else paths) == count
        sizes = [0 if path in paths[i + 1 :] else oracles.size(s.params, f"{path}/") for i, path in enumerate(paths)]
        assert [node.attrs["num_params"] for node in blocks] == sizes
    assert s.mox.attrs["num_params"] == oracles.size(s.params)
    assert s.mox.attrs["param_bytes"] == sum(leaf.nbytes for leaf in jax.tree.leaves(s.params))


@operation
def swap(s):
    edited = yax.sub(s.model.activation, yax.call(jnp.tanh), s.mox)
    s.assert_edited(s.results(edited), s.results(s.build(tanh=True).run))


def check_adapters(s, kernels, recipe=yax.lora, base=None, by_hand=None):
    """`base` is an earlier recipe on those kernels, which does what `by_hand` does to each matrix."""
    if kernels is None:
        raise NotApplicable
    edited, params = s.mox, s.params
    if base:
        edited, params = yax.sub(kernels.query, base, edited), oracles.changed(kernels, params, by_hand)
    edited = yax.sub(kernels.query, recipe(rank=2, alpha=3), edited)
    adapters, rest = yax.split("//*[@added]", edited, yax.migrate(edited, s.params, jax.random.key(0)))
    adapters, rng = flat(adapters), np.random.default_rng(1)
    # With larger ones, one ulp in the weights of the pruned `gemma4` moves its own gradient by 1e-3.
    size = 0.1 if recipe is yax.dora else 0.3
    for path in sorted(path for path in adapters if path.endswith("/b")):
        assert not adapters[path].any()
        adapters[path] = rng.normal(0, size, adapters[path].shape).astype(np.float32)
    adapters = nested(adapters)
    merged, pull = jax.vjp(jax.jit(oracles.Adapters(kernels, params, adapters, scale=3 / 2).merged), adapters)
    result, of_merged = s.reference(merged, s.inputs)
    if base:  # integers have no gradients
        actual = s.results(lambda adapters, inputs: edited(yax.join(adapters, rest), inputs), adapters)
        s.assert_edited(actual, (result, None if s.decodes else pull(of_merged)[0]))
    else:
        actual = s.results(edited, yax.join(adapters, rest))
        own = None if s.decodes else pull(of_merged)[0]
        s.assert_edited((actual[0], own and yax.split("//*[@added]", edited, actual[1])[0]), (result, own))
        if recipe is yax.lora and own:
            assert_same(yax.split("//*[@added]", edited, actual[1])[1], of_merged)
    assert_same(yax.merge(edited, yax.join(adapters, rest)), merged)


@operation
def lora(s):
    check_adapters(s, s.model.projections)


@operation
def lora_other(s):
    check_adapters(s, s.model.others)


@operation
def lora_shared(s):
    check_adapters(s, s.model.shared)


@operation
def qlora(s):
    check_adapters(s, s.model.projections, yax.lora, yax.quantize(4), oracles.rounded)


@operation
def qlora_other(s):
    check_adapters(s, s.model.others, yax.lora, yax.quantize(4), oracles.rounded)


@operation
def prune_dora(s):
    check_adapters(s, s.model.projections, yax.dora, yax.prune(0.5), oracles.halved)


def check_stored(s, kernels, recipe, by_hand, prepare=None):
    if kernels is None:
        raise NotApplicable
    given = oracles.changed(kernels, s.params, prepare) if prepare else s.params
    edited, params = yax.sub(kernels.query, recipe, s.mox), oracles.changed(kernels, given, by_hand)
    weights = yax.migrate(edited, given)
    assert_same(yax.merge(edited, weights), params)
    assert_same(jax.jit(edited)(weights, s.inputs), s.reference(params, s.inputs)[0])


@operation
def factorize(s):
    check_stored(s, s.model.projections, yax.factorize(2), oracles.truncated, oracles.with_gap)


@operation
def tied(s):
    check_stored(s, s.model.tied, yax.quantize(4), oracles.rounded)


@operation
def cast(s):
    edited, by_hand = yax.sub(s.model.whole, yax.cast(jnp.bfloat16), s.mox), s.build(dtype=jnp.bfloat16)
    args = (s.params, s.inputs)
    expected = oracles.products(by_hand.run, *args)
    assert expected != oracles.products(s.model.run, *args), "the oracle cannot tell this edit from none"
    assert oracles.products(edited, *args) == expected
    result, exact = jax.jit(edited)(*args), s.expected[0]
    assert (result.shape, result.dtype) == (exact.shape, exact.dtype)
    if not s.decodes:
        assert 0 < distance(result, exact) < 2 * distance(jax.jit(by_hand.run)(*args), exact)
        return
    # Rounding may break a near tie, so each token must be the best after those before it, within that rounding.
    logits, rounded = (np.float32(jax.jit(model.scores)(*args, result)) for model in (s.model, by_hand))
    chosen = np.take_along_axis(logits, np.asarray(result)[:, 1:, None], -1)[..., 0]
    assert (logits.max(-1) - chosen).max() <= 2 * np.abs(rounded - logits).max()


@operation
def remat(s):
    edited = yax.sub(s.blocks, yax.remat(), s.mox)
    calls = [name for name, _ in oracles.module_calls(s.model.run, s.params, s.inputs) if name in s.model.blocks]
    (checkpoint,) = oracles.equations(jax.checkpoint(lambda x: x), 0.0)
    made = [each for each in oracles.equations(edited, s.params, s.inputs) if each.primitive is checkpoint.primitive]
    assert len(made) == len(calls)
    for actual, expected in zip(s.results(edited), s.expected):
        if expected is not None:
            assert_same(actual, expected)


@operation
def capture(s):
    blocks, expected = yax.query(s.blocks, s.mox), oracles.intermediates(s.model, s.params)
    if s.decodes:  # the oracle does not reach into the loop
        blocks = [node for node in blocks if "encoder" in node.attrs["path"]]
        expected = {path: value for path, value in expected.items() if "encoder" in path}
    result, captured = jax.jit(yax.capture(blocks, s.mox))(s.params, s.inputs)
    assert_same(result, s.expected[0])
    assert len(captured) == len(expected)
    assert_same({node.attrs["path"]: captured[node.xpath] for node in blocks}, expected)


@operation
def find_nan(s):
    find = yax.find_nan(s.mox)
    assert find(s.params, s.inputs) is None
    params, path = flat(s.params), s.model.poisoned
    params[path] = params[path].copy()
    params[path].flat[5] = np.nan
    found = find(nested(params), s.inputs)
    assert found is not None
    assert (found.phase, found.argument) == ("weight", f"0/{path}")
    assert found.module.attrs["path"] == path.rpartition("/")[0]
