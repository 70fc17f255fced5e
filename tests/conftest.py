import gc

import jax
import pytest
from hypothesis import HealthCheck, settings

# Virtual devices, so that the tests of sharding run on any machine.
jax.config.update("jax_num_cpu_devices", 8)
# The models are tiny, so nearly all of the time goes into compiling them.
jax.config.update("jax_disable_most_optimizations", True)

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
