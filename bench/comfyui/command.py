"""Times the INT8 Attention node in ComfyUI, on Flux and Wan at real width and token count with random weights."""

import argparse
import os
import tempfile
from pathlib import Path

import torch
from host import comfyui

from .. import shapes
from . import call_time, step_time
from .host import Host


def main() -> None:
    parser = argparse.ArgumentParser(prog="python bench/comfyui", description=__doc__)
    parser.add_argument("--comfyui", type=Path, help="its folder, if it is not where the tests look")
    parser.add_argument("--tiny", action="store_true", help="try the script itself on tiny models, on any machine")
    commands = parser.add_subparsers(dest="command", required=True)
    steps = commands.add_parser("steps", help="step times, and what the guard and the timer cost")
    steps.add_argument("--model", choices=step_time.PLANS, help="only this one")
    steps.add_argument("--no-flash", action="store_true", help="probe without FlashAttention-2, as on Windows")
    calls = commands.add_parser("calls", help="single calls through ComfyUI's hook")
    calls.add_argument("shapes", nargs="*", default=["image"])
    options = parser.parse_args()
    if options.comfyui:
        os.environ["COMFYUI_PATH"] = str(options.comfyui)
    if comfyui.find() is None:
        parser.error(f"ComfyUI is not in {options.comfyui or 'the usual places'}: name its folder with --comfyui")
    if not (options.tiny or torch.cuda.is_available()):
        parser.error("needs a GPU, or --tiny")
    try:
        selected = shapes.select(options.shapes) if options.command == "calls" else []
    except ValueError as error:
        parser.error(str(error))
    with tempfile.TemporaryDirectory() as base:
        host = Host(comfyui.load(base), options.tiny)
        import comfy.utils

        comfy.utils.PROGRESS_BAR_ENABLED = False
        print(torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU", "torch", torch.__version__)
        if options.command == "calls":
            call_time.run(host, selected)
            return
        if options.no_flash:
            host.probe_without_flash()
        for name in [options.model] if options.model else step_time.PLANS:
            step_time.run(host, name)
