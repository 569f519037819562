"""Loads ComfyUI into this process, and the pack through ComfyUI's own loader."""

import asyncio
import importlib
import os
import sys
import types
from pathlib import Path

import torch

ROOT = Path(__file__).resolve().parents[2]
DEFAULT_PLACES = (ROOT.parent.parent, Path.home() / "comfy" / "ComfyUI", Path.home() / "ComfyUI")


def find():
    """ComfyUI's folder, or None."""
    named = os.environ.get("COMFYUI_PATH")
    places = [Path(named).resolve()] if named else DEFAULT_PLACES
    return next((place for place in places if (place / "comfy" / "sd.py").is_file()), None)


def start(base=None, cpu=False):
    """Makes ComfyUI importable, with its user folders under `base`."""
    sys.path.insert(0, str(find()))
    from comfy.cli_args import args

    args.cpu = cpu or not torch.cuda.is_available()
    args.base_directory = base and str(base)
    args.use_pytorch_cross_attention = True  # the CPU default gets boolean masks wrong


def load(base, cpu=False):
    start(base, cpu)
    import nodes

    assert asyncio.run(nodes.load_custom_node(str(ROOT))), "ComfyUI refused the pack: see the log"
    return Host(Path(base), nodes.NODE_CLASS_MAPPINGS)


class Host:
    """Runs nodes as ComfyUI's executor does, and takes the server's place to collect their events."""

    client_id = None

    def __init__(self, base, classes):
        self.base = base
        self.classes = classes
        self.events = []
        try:
            import server
        except ImportError:  # an install without the web server's dependencies
            server = sys.modules["server"] = types.SimpleNamespace(PromptServer=types.SimpleNamespace())
        server.PromptServer.instance = self

    def send_sync(self, name, payload, client=None):
        self.events.append((name, payload))

    def last_event(self, panel):
        return next(payload for name, payload in reversed(self.events) if name == f"int8_attention.{panel}")

    def module(self, name):
        """A module of the copy of the pack that ComfyUI loaded, which is not `int8_attention`."""
        return importlib.import_module(f"{str(ROOT).replace('.', '_x_')}.{name}")

    def execute(self, node_id, node="1", **inputs):
        """The node's NodeOutput. Widgets that are left out get their defaults."""
        from comfy_api.latest import io

        cls = self.classes[node_id].PREPARE_CLASS_CLONE(None)
        cls.hidden.unique_id = node
        required = [widget for widget in cls.define_schema().inputs if isinstance(widget, io.WidgetInput)]
        defaults = {widget.id: widget.default for widget in required if not widget.optional}
        with torch.inference_mode():
            return cls.execute(**{**defaults, **inputs})

    def run(self, node_id, node="1", **inputs):
        return self.execute(node_id, node, **inputs).args
