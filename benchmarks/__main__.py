"""Runs the benchmarks, each part in a process of its own so that none inherits another's caches."""

import argparse
import os
import platform
import subprocess
import sys

import flax
import jax

PARTS = (
    "readme",
    "tracing",
    "edits",
    "weights",
    "qlora",
    "scaling",
    "sessions",
    "queries",
    "widget",
    "inside",
    "circuits",
    "rolling",
    "attention",
)

parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(PARTS)}; default: all")
parser.add_argument("--layers", default="12,120,1200", help="model depths (default: %(default)s)")
options = parser.parse_args()
if unknown := set(options.parts) - set(PARTS):
    parser.error(f"no part {', '.join(unknown)}; choose from {', '.join(PARTS)}")

print(f"Python {platform.python_version()}, JAX {jax.__version__}, Flax {flax.__version__}, {os.cpu_count()} cores")
for part in options.parts or PARTS:
    print(f"\n== {part}", flush=True)
    environment = {**os.environ, "YAX_BENCHMARK_LAYERS": options.layers}
    subprocess.run([sys.executable, "-m", f"benchmarks.{part}"], env=environment, check=True)
