"""Runs these benchmarks from a checkout, with nothing installed."""

import sys
from pathlib import Path
from types import ModuleType

if not __package__:
    root = Path(__file__).resolve().parents[2]
    sys.path[0] = str(root / "tests")  # for its ComfyUI and its models
    sys.modules["int8_attention"] = ModuleType("int8_attention")
    sys.modules["int8_attention"].__path__ = [str(root)]

from int8_attention.bench.comfyui.command import main

main()
