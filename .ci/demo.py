"""Set up, then run INT8 attention on Flux's shape beside SDPA. Arguments go to `int8-attention benchmark`."""

import subprocess
import sys

import environment

environment.create()
environment.install("matplotlib")
arguments = sys.argv[1:] or ["flux", "--peers"]
sys.exit(subprocess.call([environment.PYTHON, environment.ROOT / "bench", "benchmark", *arguments]))
