"""Runs these benchmarks from a source tree, with nothing installed."""

import sys
from pathlib import Path
from types import ModuleType

if not __package__:
    sys.modules["int8_attention"] = ModuleType("int8_attention")
    sys.modules["int8_attention"].__path__ = [str(Path(__file__).resolve().parents[2])]

from int8_attention.bench.comfyui.command import main

main()
