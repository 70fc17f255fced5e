import jax
from hypothesis import HealthCheck, settings

# Virtual devices, so that the tests of sharding run on any machine.
jax.config.update("jax_num_cpu_devices", 8)

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("seeded")
