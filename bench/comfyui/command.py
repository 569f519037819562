"""Times the INT8 Attention node in ComfyUI."""

import argparse
import os
import tempfile
from pathlib import Path

import torch
from host import comfyui

from .. import shapes
from ..quality import weights
from ..quality.command import TRAINED
from ..quality.model import SmallWan
from ..quality.video import Grid
from ..terminal import count
from . import call_time, step_time, two_samplers
from .host import Host


def main() -> None:
    parser = argparse.ArgumentParser(prog="python bench/comfyui", description=__doc__)
    parser.add_argument("--comfyui", type=Path, help="its folder, if it is not where the tests look")
    parser.add_argument("--tiny", action="store_true", help="try the script itself on tiny models, on any machine")
    commands = parser.add_subparsers(dest="command", required=True)
    steps = commands.add_parser("steps", help="whole runs' time and memory, and what the guard and the timer cost")
    steps.add_argument("--model", choices=step_time.PLANS, help="only this one")
    steps.add_argument("--no-flash", action="store_true", help="probe without FlashAttention-2, as on Windows")
    calls = commands.add_parser("calls", help="single calls through ComfyUI's hook")
    calls.add_argument("shapes", nargs="*", default=["image"])
    sparse = commands.add_parser("two-samplers", help="sparsity on 4 steps in two samplers, on a trained model")
    sparse.add_argument("--weights", type=Path, default=TRAINED[SmallWan.name], help="of the quality command's wan")
    sparse.add_argument("--grid", nargs=3, type=count, metavar=("FRAMES", "ROWS", "COLUMNS"), help="in tokens")
    options = parser.parse_args()
    if options.comfyui:
        os.environ["COMFYUI_PATH"] = str(options.comfyui)
    if comfyui.find() is None:
        parser.error(f"ComfyUI is not in {options.comfyui or 'the usual places'}: name its folder with --comfyui")
    if not (options.tiny or torch.cuda.is_available()):
        parser.error("needs a GPU, or --tiny")
    try:
        selected = shapes.select(options.shapes) if options.command == "calls" else []
        trained = weights.load(options.weights) if options.command == "two-samplers" else None
    except (ValueError, OSError) as error:
        parser.error(str(error))
    if trained and not isinstance(trained, SmallWan):
        parser.error(f"{options.weights} holds the {trained.name} model, and ComfyUI can only run {SmallWan.name}")
    with tempfile.TemporaryDirectory() as base:
        host = Host(comfyui.load(base), options.tiny)
        import comfy.utils

        comfy.utils.PROGRESS_BAR_ENABLED = False
        print(torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU", "torch", torch.__version__)
        if options.command == "calls":
            call_time.run(host, selected)
        elif isinstance(trained, SmallWan):
            two_samplers.run(host, trained, options.grid and Grid(*options.grid))
        else:
            if options.no_flash:
                host.probe_without_flash()
            for name in [options.model] if options.model else step_time.PLANS:
                step_time.run(host, name)
