import os

import jax
import pytest

os.environ.setdefault("HF_HUB_OFFLINE", "1")
os.environ["USE_TF"] = "0"  # Gemma brings TensorFlow, which Transformers would take seconds to import.
# The models are tiny, so nearly all of the time goes into compiling them.
jax.config.update("jax_disable_most_optimizations", True)
pytest.register_assert_rewrite("interop.operations", "interop.oracles")


def pytest_configure(config):
    config.addinivalue_line("markers", "gemma: needs a process without the other models")
