"""Edits on sharded NNX models keep the shardings and their names."""

import jax
from flax import nnx
from jax.sharding import AxisType
from support.checks import KEY, assert_close
from support.sharded_step import X, mesh_of

import yax_nb as yax


def test_a_scanned_replacement_is_sharded_and_named_like_the_old():
    def linear(seed):
        init = nnx.with_partitioning(nnx.initializers.normal(), (None, "model"))
        return nnx.Linear(8, 8, use_bias=False, kernel_init=init, rngs=nnx.Rngs(seed))

    class Stack(nnx.Module):
        def __init__(self):
            stack = nnx.vmap(lambda key: nnx.Sequential(linear(key)), transform_metadata={nnx.PARTITION_NAME: None})
            self.layers = stack(jax.random.split(KEY, 2))

        def __call__(self, x):
            return nnx.scan(lambda x, layer: layer(x), in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)(x, self.layers)

    with jax.set_mesh(mesh_of(AxisType.Auto)):
        model, new = Stack(), linear(1)
        edited = yax.sub("//Linear", new, mox := yax.make_mox(model)(X))
        tuned = yax.migrate(edited, model, since=mox)
        abstract = jax.tree.map(lambda w: jax.ShapeDtypeStruct(w.shape, w.dtype, sharding=w.sharding), model)
        specs = [jax.tree.leaves(each)[0].sharding.spec for each in (tuned, yax.migrate(edited, abstract))]
        specs += jax.tree.leaves(nnx.get_partition_spec(nnx.state(tuned)))
        assert specs == [jax.P(None, None, "model")] * 3
        assert_close(tuned(X), new(new(X)))


def test_adapters_are_sharded_like_their_kernels():
    mesh = jax.make_mesh((8,), ("model",), axis_types=(AxisType.Auto,))
    with jax.set_mesh(mesh):
        init = nnx.with_partitioning(nnx.initializers.normal(), (None, "model"))
        model = nnx.Linear(8, 16, kernel_init=init, rngs=nnx.Rngs(0))
        tuned = yax.migrate(yax.sub("//Linear", yax.lora(2), yax.make_mox(model)(X)), model)
        assert tuned.lora.b[...].sharding.spec == jax.P(None, "model")
        assert nnx.get_partition_spec(nnx.state(tuned))["lora"]["b"].get_value() == jax.P(None, "model")
        assert_close(tuned(X), model(X))
