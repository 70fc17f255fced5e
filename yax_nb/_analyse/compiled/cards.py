"""GPUs that XLA can compile for although they are not there. It needs JAX's CUDA plugin, and no driver.

This is the one file that rests on `jax.experimental.topologies`. Nothing is autotuned, so the result is a plan.
"""

from typing import Any, NamedTuple

import jax

from yax_nb._errors import YaxError

_KIB, _MIB = 2**10, 2**20


class Card(NamedTuple):
    """Holds NVIDIA's published figures for one GPU."""

    name: str
    capability: tuple[int, int]
    cores: int
    fpus_per_core: int
    gigahertz: float
    memory: int  # MiB
    bandwidth: int  # GB a second
    cache: int  # MiB at level 2
    shared: int  # KiB on each core
    threads_per_core: int

    def description(self) -> str:
        """Returns the card as XLA's `GpuTargetConfigProto`, in text."""
        return f"""
            platform_name: "CUDA" device_description_str: "{self.name}"
            dnn_version_info {{ major: 9 minor: 12 }} runtime_version {{ major: 13 }}
            gpu_device_info {{
                cuda_compute_capability {{ major: {self.capability[0]} minor: {self.capability[1]} }}
                core_count: {self.cores} fpus_per_core: {self.fpus_per_core} clock_rate_ghz: {self.gigahertz}
                device_memory_size: {self.memory * _MIB} memory_bandwidth: {self.bandwidth * 10**9}
                l2_cache_size: {self.cache * _MIB}
                shared_memory_per_core: {self.shared * _KIB} shared_memory_per_block_optin: {(self.shared - 1) * _KIB}
                shared_memory_per_block: {48 * _KIB} registers_per_core_limit: 65536 registers_per_block_limit: 65536
                threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: {self.threads_per_core}
                block_dim_limit_x: {2**31 - 1} block_dim_limit_y: 65535 block_dim_limit_z: 65535
            }}"""


CARDS = {
    "H100": Card("NVIDIA H100 80GB HBM3", (9, 0), 132, 128, 1.98, 81_000, 3352, 50, 228, 2048),
    "A100": Card("NVIDIA A100-SXM4-80GB", (8, 0), 108, 64, 1.41, 81_000, 2039, 40, 164, 2048),
    "L4": Card("NVIDIA L4", (8, 9), 58, 128, 2.04, 22_500, 300, 48, 100, 1536),
}


def card_named(name: Any) -> Card:
    if not isinstance(name, str) or name.strip().upper() not in CARDS:
        raise YaxError(f"`device` is None for this machine's own, or one of {', '.join(CARDS)}. Got {name!r:.40}.")
    return CARDS[name.strip().upper()]


def devices_of(card: Card, count: int) -> list[Any]:
    """Returns `count` stand-ins for this card. A program can be compiled for them, but not run."""
    from jax.experimental import topologies

    try:
        found = topologies.get_topology_desc(platform="cuda", target_config=card.description(), topology=f"1x1x{count}")
    except (RuntimeError, NotImplementedError) as error:
        raise YaxError(
            f"To compile for an {card.name}, JAX needs its CUDA plugin, which runs on Linux and needs no GPU: "
            f"`pip install 'jax[cuda13]=={jax.__version__}'`. Where there is no NVIDIA driver, also set "
            "JAX_SKIP_CUDA_CONSTRAINTS_CHECK=1 before JAX is imported. Then restart the kernel."
        ) from error
    return list(found.devices)
