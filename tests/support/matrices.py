"""What the recipes on weights do to one `(fan_in, fan_out)` matrix, written by hand."""

import itertools

import jax.numpy as jnp
import numpy as np
from scipy.stats import norm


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


NF4_LEVELS = np.sort([*norm.ppf(np.linspace(0.9677083, 0.5, 9)), *-norm.ppf(np.linspace(0.9677083, 0.5, 8))[:-1]])
NF4_LEVELS /= NF4_LEVELS[-1]


def best_nf4(matrix, group):
    """Each group of a column on the NormalFloat levels, at the best of ten scales."""
    result = np.zeros_like(matrix)
    for start, column in itertools.product(range(0, len(matrix), group), range(matrix.shape[1])):
        values = np.float64(matrix[start : start + group, column])
        scales = np.outer([1, 0.95, 0.9, 0.85, 1.05], [1, -1]).reshape(-1, 1) * np.abs(values).max()
        tried = [levels[np.abs(values[:, None] - levels).argmin(1)] for levels in scales * NF4_LEVELS]
        result[start : start + group, column] = min(tried, key=lambda each: ((each - values) ** 2).sum())
    return result
