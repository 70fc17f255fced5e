"""`roll` on Linen: what runs between the blocks, state, sharding, and the calls that it must refuse."""

from collections.abc import Callable

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support.checks import KEY, assert_close, normal, randomised, shapes
from support.uncompiled import uncompiled

import yax_nb as yax

X = normal(2, 4)
DEPTH = 3


class Block(nn.Module):
    @nn.compact
    def __call__(self, x, shift=0.0):
        return jnp.tanh(nn.Dense(4, name="dense")(x) + shift)


class Normed(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.BatchNorm(not self.is_mutable_collection("batch_stats"), momentum=0.5)(nn.Dense(4)(x))
        self.sow("intermediates", "mean", x.mean())
        return x


class Stack(nn.Module):
    loop: Callable
    block: type = Block

    def setup(self):
        self.blocks = [self.block() for _ in range(DEPTH)]

    def __call__(self, x, *rest):
        return self.loop(self.blocks, x, *rest)

    def first(self, x):
        return self.blocks[0](x)


def chain(blocks, x):
    for block in blocks:
        x = block(x)
    return x


def traced(model, *args):
    variables = randomised(jax.eval_shape(model.init, KEY, *args))
    return variables, yax.make_mox(model.apply)(variables, *args)


def rolled(model, *args, query="/*/*/module_call"):
    variables, mox = traced(model, *args)
    edited = yax.sub(query, yax.roll(), mox)
    return variables, edited, yax.migrate(edited, variables)


def by_hand(variables):
    """`blocks_0` with the layers of all."""
    return {
        name: {"blocks_0": jax.tree.map(lambda *xs: np.stack(xs), *tree.values())} for name, tree in variables.items()
    }


def gradients(fn, variables, *args):
    def loss(*args):
        out = fn(*args)
        return sum(jnp.sin(leaf).sum() for leaf in jax.tree.leaves(out)), out

    return uncompiled(jax.grad(loss, range(1 + len(args)), has_aux=True), variables, *args)


def residual(blocks, x):
    for block in blocks:
        x = x + 0.5 * nn.relu(block(x))
    return x


def collecting(blocks, x):
    sizes = []
    for block in blocks:
        sizes.append((x := block(x)).std())
    return x, sizes


def shifted(blocks, x):
    shifts = jnp.cumsum(jnp.broadcast_to(x, (DEPTH, *x.shape)), 0)
    for index, block in enumerate(blocks):
        x = block(x, shifts[index])
    return x


def from_the_start(blocks, x):
    start = x
    for block in blocks:
        x = block(x, start)
    return x


def momentum(blocks, x):
    velocity = jnp.zeros_like(x)
    for block in blocks:
        velocity = 0.9 * (velocity + block(x))
        x = x + velocity
    return x


LOOPS = {
    **{loop.__name__: loop for loop in (residual, collecting, shifted, from_the_start, momentum)},
    "side by side": lambda blocks, x: [block(x) for block in blocks],
    "two passes": lambda blocks, x: chain(blocks, 2 * chain(blocks, x)),
    "reversed": lambda blocks, x: chain(blocks[::-1], x),
    "reads a weight": lambda blocks, x: chain(blocks, x) + blocks[1].variables["params"]["dense"]["bias"],
}


@pytest.mark.parametrize("name", LOOPS)
def test_loops(name):
    model = Stack(LOOPS[name])
    variables, edited, stacked = rolled(model, X)
    assert yax.query("//scan/@length", edited) == (DEPTH,) * (1 + (name == "two passes"))
    (grads, x_grad), out = gradients(edited, stacked, X)
    assert_close(((yax.merge(edited, grads), x_grad), out), gradients(model.apply, variables, X))


def dense_net(blocks, x):
    first = blocks[0](x, x)
    return blocks[2](blocks[1](first, x), first)


REFUSED = {
    "constant 0.0 in `add`.* has 1.0": lambda blocks, x: blocks[2](blocks[1](blocks[0](x, 0.0), 1.0), 2.0),
    "an earlier block that no loop carries": dense_net,
    "has `sin`.* has `cos`": lambda blocks, x: blocks[2](jnp.cos(blocks[1](jnp.sin(blocks[0](x))))),
    "an effect after it": lambda blocks, x: chain(blocks[1:], (x := blocks[0](x), jax.debug.print("{}", x))[0]),
    "must all run, in order": lambda blocks, x: blocks[1](chain(blocks, x)),
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_no_scan_can_do_is_refused(message):
    with pytest.raises(yax.EditError, match=message):
        rolled(Stack(REFUSED[message]), X)


def test_other_calls_run_all_blocks_or_are_refused():
    model = Stack(lambda blocks, x, count=DEPTH: chain(blocks[:count], x))
    variables, edited, stacked = rolled(model, X)
    assert_close(edited(stacked, X[:1]), model.apply(variables, X[:1]))
    assert_close(edited(stacked, X, 0), X)
    with pytest.raises(yax.EditError, match="This call runs blocks_0, blocks_1\\."):
        edited(stacked, X, 2)
    with pytest.raises(yax.EditError, match="called here without the rest"):
        edited(stacked, X, method="first")
    with pytest.raises(yax.EditError, match="no stack of 3 layers"):
        edited(jax.tree.map(lambda stack: stack[:2], stacked), X)


def test_a_weight_that_is_read_outside_the_holder_is_refused():
    model = Stack(chain)
    variables, _ = traced(model, X)
    mox = yax.make_mox(lambda v, x: model.apply(v, x) + v["params"]["blocks_0"]["dense"]["bias"].mean(0))(variables, X)
    with pytest.raises(yax.EditError, match="blocks_0/dense/bias is also used outside"):
        yax.sub("//Block", yax.roll(), mox)


def test_statistics_are_stacked_and_sown_values_stay_by_block():
    model, mutable = Stack(chain, Normed), ["batch_stats", "intermediates"]
    variables = jax.tree.map(jnp.abs, traced(model, X)[0])
    _, edited, _ = rolled(model, X)
    out, state = uncompiled(lambda v: edited(v, X, mutable=mutable), yax.migrate(edited, variables))
    expected, after = model.apply(variables, X, mutable=mutable)
    assert_close((out, state), (expected, {**after, **by_hand({"batch_stats": after["batch_stats"]})}), 1e-4)


def test_steps_between_blocks_can_be_edited_all_at_once():
    def layers(act):
        return nn.Sequential([part for _ in range(DEPTH) for part in (nn.Dense(4), act)] + [act, act])

    variables, edited, stacked = rolled(layers(nn.sigmoid), X, query="//Dense")
    assert_close(yax.sub("//sigmoid", yax.call(jnp.sin), edited)(stacked, X), layers(jnp.sin).apply(variables, X))
    for index in (1, 2, 3):
        with pytest.raises(yax.EditError):
            yax.sub(f"(//sigmoid)[{index}]", yax.call(jnp.sin), edited)
    short = nn.Sequential([nn.Dense(4), nn.sigmoid, nn.Dense(4), nn.sigmoid, nn.sigmoid, nn.sigmoid])
    with pytest.raises(yax.EditError, match="singles out one"):
        yax.sub("(//sigmoid)[3]", yax.call(jnp.sin), rolled(short, X, query="//Dense")[1])


@pytest.mark.parametrize("order", [1, -1])
def test_rolls_nest(order):
    model = Stack(chain, lambda: Stack(chain))
    variables, edited = traced(model, X)
    for query in ("//Block", "//Stack//Stack")[::order]:
        edited = yax.sub(query, yax.roll(), edited)
    edited = yax.sub("//Dense", yax.lora(2), edited)
    weights = randomised(yax.migrate(edited, variables))
    assert shapes(weights)["params"]["blocks_0"]["blocks_0"]["dense"]["lora"]["a"] == (DEPTH, DEPTH, 4, 2)
    assert_close(uncompiled(edited, weights, X), model.apply(yax.merge(edited, weights), X))


@pytest.mark.parametrize("recipe", [yax.remat(), yax.cast(jnp.float16), yax.fake_quantize(4), yax.freeze()], ids=repr)
@pytest.mark.parametrize("query", ["/*/*", "//Stack"])
def test_an_edit_around_the_blocks_holds_in_either_order(recipe, query):
    variables, mox = traced(nn.Sequential([Stack(chain)]), X)
    around = yax.sub(query, recipe, mox)
    (expected_grads, _), expected = gradients(around, variables, X)
    for edited in yax.sub("//Block", yax.roll(), around), yax.sub(query, recipe, yax.sub("//Block", yax.roll(), mox)):
        (grads, _), out = gradients(edited, yax.migrate(edited, variables), X)
        assert yax.query("count(//scan//Dense)", edited) == 1
        assert edited.attrs["num_params"] == mox.attrs["num_params"]
        assert_close(
            (out, grads["params"]), (expected, {"layers_0": by_hand(expected_grads["params"])["layers_0"]}), 2e-3
        )


def test_a_loop_inside_the_holders_own_jit():
    class Jitted(Stack):
        @nn.jit
        def __call__(self, x):
            return chain(self.blocks, x)

    model = Jitted(chain)
    variables, edited, _ = rolled(model, X, query="//Block")
    edited = yax.sub("//Dense", yax.lora(2), edited)
    weights = randomised(yax.migrate(edited, variables))
    assert_close(uncompiled(edited, weights, X), model.apply(yax.merge(edited, weights), X))


def test_one_of_two_like_models():
    model = Stack(chain)
    teacher, student = traced(model, X)[0], randomised(traced(model, X)[0], 3)

    def gap(both, x):
        return model.apply(both["teacher"], x) - model.apply(both["student"], x)

    both = {"teacher": teacher, "student": student}
    edited = yax.sub("/*/*[2]/Block", yax.roll(), yax.make_mox(gap)(both, X))
    weights = yax.migrate(edited, both)
    assert_close(weights, {"teacher": teacher, "student": by_hand(student)})
    assert_close(uncompiled(edited, weights, X), gap(both, X))


def test_replayed_on_a_training_step():
    model, optimizer = Stack(residual), optax.adam(0.1)
    variables, edited, stacked = rolled(model, X)

    def step(params, state):
        grads = jax.grad(lambda params: model.apply({"params": params}, X).sum())(params)
        return optax.apply_updates(params, optimizer.update(grads, state)[0])

    params, stacked = variables["params"], stacked["params"]
    replayed = yax.replay(edited, yax.make_mox(step)(params, optimizer.init(params)))
    expected = by_hand({"params": uncompiled(step, params, optimizer.init(params))})
    assert_close(uncompiled(replayed, stacked, optimizer.init(stacked)), expected["params"], 1e-4)


def test_as_a_module_it_initialises_stacks():
    model = Stack(chain)
    module = yax.as_module(rolled(model, X)[1])
    assert_close(module.init(KEY, X), by_hand(model.init(KEY, X)))


@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_boxes_and_shardings_gain_an_axis(kind):
    def boxed():
        return nn.Dense(4, use_bias=False, kernel_init=nn.with_partitioning(nn.initializers.ones, (None, "model")))

    model = Stack(lambda blocks, x: [block(x) for block in blocks], boxed)
    variables = traced(model, X)[0]
    with jax.set_mesh(mesh := jax.make_mesh((1,), ("model",), (getattr(jax.sharding.AxisType, kind),))):
        variables = jax.device_put(variables, jax.NamedSharding(mesh, jax.P(None, "model")))
        edited = yax.sub("//Dense", yax.roll(), yax.make_mox(model.apply)(variables, X))
        stacked = yax.migrate(edited, variables)
        kernel = stacked["params"]["blocks_0"]["kernel"]
        assert (kernel.names, kernel.value.sharding.spec) == ((None, None, "model"), jax.P(None, None, "model"))
        assert_close(edited(stacked, X), model.apply(variables, X))
        merged = yax.merge(edited, stacked)
    assert_close(merged, variables)
    assert merged["params"]["blocks_2"]["kernel"].value.sharding.spec == jax.P(None, "model")


def through_custom_gradient(factor):
    return jax.custom_gradient(lambda x: (x, lambda gradient: gradient * factor))


def around_a_function_of_jaxs(factor):
    sign = jax.custom_jvp(jnp.sign)
    sign.defjvps(lambda tangent, *_: tangent * factor)
    return sign


@pytest.mark.parametrize("surrogate", [through_custom_gradient, around_a_function_of_jaxs])
def test_rules_are_compared_whoever_wrote_the_function(surrogate):
    class Surrogate(nn.Module):
        factor: float

        @nn.compact
        def __call__(self, x):
            return surrogate(self.factor)(nn.Dense(2)(x))

    model, x = nn.Sequential([Surrogate(0.5), Surrogate(2.0)]), jnp.ones(2)
    mox = yax.make_mox(model.apply)(jax.eval_shape(model.init, jax.random.key(0), x), x)
    with pytest.raises(yax.EditError, match=r"constant 0\.5 in `mul`, in the derivative rule"):
        yax.sub("//Surrogate", yax.roll(), mox)


def test_two_models_run_their_blocks_on_the_same_weights():
    class Twin(Stack):
        pass

    first, second = Stack(chain), Twin(chain)
    variables = traced(first, X)[0]

    def both(variables, x):
        return first.apply(variables, x) + second.apply(variables, 2 * x)

    edited = yax.sub("//Block", yax.roll(), yax.make_mox(both)(variables, X))
    assert_close(edited(yax.migrate(edited, variables), X), both(variables, X))
