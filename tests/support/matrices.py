"""What the recipes on weights do to one `(fan_in, fan_out)` matrix, written by hand."""

import jax.numpy as jnp
import numpy as np


def rounded(matrix, bits, group=None):
    groups = np.asarray(matrix).reshape(-1, group or len(matrix), matrix.shape[1])
    step = np.abs(groups).max(1, keepdims=True) / np.float32(2 ** (bits - 1) - 1)
    return (np.rint(groups / step) * step).reshape(matrix.shape)


def truncated(matrix, rank):
    u, values, v = np.linalg.svd(np.asarray(matrix, float))
    return ((u[:, :rank] * values[:rank]) @ v[:rank]).astype(np.float32)


def pruned(matrix, amount):
    sizes = np.abs(np.asarray(matrix))
    if amount == "2:4":
        return np.where(sizes > np.sort(sizes.reshape(-1, 4, sizes.shape[1]), 1)[:, 1].repeat(4, 0), matrix, 0)
    return np.where(sizes > np.sort(sizes.ravel())[round(amount * sizes.size) - 1], matrix, 0)


def decomposed(matrix, update, magnitude):
    """DoRA, on matrices that may be stacked."""
    return magnitude[..., None, :] * (matrix + update) / jnp.linalg.norm(matrix + update, axis=-2, keepdims=True)


def each(fn, matrices, *args):
    matrices = np.asarray(matrices)
    flat = matrices.reshape(-1, *matrices.shape[-2:])
    return jnp.asarray(np.stack([fn(matrix, *args) for matrix in flat]).reshape(matrices.shape))
