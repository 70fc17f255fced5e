import gc

import jax
from hypothesis import HealthCheck, settings

# Virtual devices, so that the tests of sharding run on any machine.
jax.config.update("jax_num_cpu_devices", 8)
# The models are tiny, so nearly all of the time goes into compiling them.
jax.config.update("jax_disable_most_optimizations", True)

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("seeded")


def pytest_collection_finish():
    # What the imports made lives to the end, and each full collection would walk all of it.
    gc.freeze()
