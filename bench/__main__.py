"""Runs the `int8-attention` command from a source tree, with nothing installed: `python bench doctor`."""

import sys
from pathlib import Path
from types import ModuleType

if not __package__:
    # The tree's folder can have any name, and putting it on sys.path would hide ComfyUI's `nodes`.
    root = ModuleType("int8_attention")
    root.__path__ = [str(Path(__file__).resolve().parents[1])]
    sys.modules[root.__name__] = root

from int8_attention.bench.cli import main

sys.exit(main())
