import gc
import os
from pathlib import Path

import jax
import pytest
from hypothesis import HealthCheck, settings

# On a GPU the workers share its memory, and products of float32 must not round to TF32.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.setdefault("NVIDIA_TF32_OVERRIDE", "0")
os.environ.setdefault("XLA_FLAGS", "--xla_gpu_enable_triton_gemm=false --xla_gpu_autotune_level=0")
if jax.__version_info__ < (0, 11):  # there the CPU compiler's older way to emit code takes a fifth less time
    os.environ["XLA_FLAGS"] += " --xla_cpu_use_fusion_emitters=false"
# Virtual devices, so that the tests of sharding run on any machine.
jax.config.update("jax_num_cpu_devices", 8)
# The models are tiny, so much of the time goes into compiling them. Workers and subprocesses share what they compile.
COMPILING = {
    "jax_disable_most_optimizations": not os.environ.get("YAX_OPTIMISED"),  # `make test-optimised` sets it
    "jax_compilation_cache_dir": str(Path(__file__).parents[1] / ".pytest_cache" / "xla"),
    "jax_traceback_in_locations_limit": 0,
    "jax_persistent_cache_min_compile_time_secs": 0,
}
for name, value in COMPILING.items():
    jax.config.update(name, value)
    os.environ[name.upper()] = str(value)

gc.set_threshold(50_000)  # the default spends a twentieth of the time on the objects of traces

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("seeded")

pytest.register_assert_rewrite("support")
pytest_plugins = ["support.magic_shell"]


@pytest.fixture(autouse=True)
def small_heap():
    """JAX's leak checker collects garbage again and again, and would walk all that earlier tests have cached."""
    gc.collect()
    gc.freeze()
