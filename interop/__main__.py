"""Runs pytest with the given arguments, on Gemma and on the rest: importing Gemma patches `nn.Module.param`."""

import subprocess
import sys
from pathlib import Path

from pytest import ExitCode

files = [str(Path(__file__).with_name(f"test_{name}.py")) for name in ("cells", "attention", "roll")]
command = [sys.executable, "-m", "pytest", *files, *sys.argv[1:]]
codes = {subprocess.call([*command, "-m", part]) for part in ("gemma", "not gemma")}
sys.exit(max(codes - {ExitCode.NO_TESTS_COLLECTED}, key=abs, default=ExitCode.NO_TESTS_COLLECTED))
