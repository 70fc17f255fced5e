"""How query time grows from 10,000 to 100,000 nodes. The target is at most 15x."""

import gc
import time
from collections.abc import Callable
from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp

import yax_nb as yax

QUERIES = (
    "//Dense",
    "//*[@features=8]",
    "//module_call//dot_general",
    "//Dense | //add | //tanh",
    "//Block/following-sibling::Block",
    "//Block/preceding-sibling::*[1]",
    "//add/ancestor::module_call",
    "//Dense/following::add",
    "//add/preceding::Dense[1]",
    "//Block[following-sibling::*/scan]",
    "//Block[count(preceding-sibling::Block) mod 2 = 0]",
    "//*[@flops > //Dense/@flops]",
    '//Dense[consumers()[@primitive="tanh"]]',
    "//add/producers()",
)
FIRST_USES = {
    "first use of one attribute": "//*[@level < 0]",
    "first use of three more": '//*[@flops < 0 or @scope = "none" or @features < 0]',
    "first use of all attributes": "//*[not(@*)]",
    "first use of the dataflow": "/*/consumers()",
}
NODES_PER_BLOCK = 7


class Block(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        return x + jnp.tanh(nn.Dense(8)(x))


class Stack(nn.Module):
    """All blocks are siblings: the worst case for the sibling axes."""

    depth: int

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        block = Block()
        for _ in range(self.depth):
            x = block(x)
        return x


query = partial(yax.query, missing_ok=True)  # a query that finds nothing has to search the whole tree


def seconds(job: Callable[[], object], runs: int = 1) -> float:
    gc.disable()  # as `timeit` does
    try:
        start = time.process_time()
        for _ in range(runs):
            job()
        return (time.process_time() - start) / runs
    finally:
        gc.enable()


def trace(size: int) -> yax.Mox:
    x = jnp.ones((2, 8))
    return yax.make_mox(Stack(size // NODES_PER_BLOCK).apply)(Stack(1).init(jax.random.key(0), x), x)


def look_up_all(mox: yax.Mox) -> None:
    for node in yax.query("//*", mox):
        yax.query(node.xpath, mox)


def report(name: str, small: float, large: float) -> None:
    print(f"{large / small:5.1f}x {large:7.3f} s  {name}", flush=True)


def main() -> None:
    small, large = trace(10_000), trace(100_000)
    print(f"growth, and time on {yax.query('count(//*)', large):,} nodes")
    for name, text in FIRST_USES.items():
        report(name, *(seconds(partial(query, text, mox)) for mox in (small, large)))
    for text in QUERIES:
        # Equal work on both sides, in turns, so that a busy machine disturbs them alike.
        on_small, on_large = partial(query, text, small), partial(query, text, large)
        report(text, *map(min, zip(*((seconds(on_small, 10), seconds(on_large)) for _ in range(2)))))
    report("every node by its xpath", *(seconds(partial(look_up_all, mox)) for mox in (small, large)))


if __name__ == "__main__":
    main()
