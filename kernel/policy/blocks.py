"""Finds a network's attention blocks from its structure, so that their numbers are known before it runs."""

from __future__ import annotations

import re

from torch import nn

LISTS = (nn.ModuleList, nn.ModuleDict)
BLOCK_LIST = re.compile(r"(blocks|layers|refiner)(\.\d+)*$")
ATTENTION = re.compile(r"att(entio)?n", re.IGNORECASE)
# These prepare the conditioning before sampling, or run only for some inputs, or beside a main block whose number
# they share.
UNNUMBERED = re.compile(r"^token_refiner|encoder|tokenizer|connector|adapter|vace_|siglip_|ref_image_|^visual\.")
# Models declare their lists in another order than they run them. The first pattern that fits gives a list's turn.
TURNS = {r"context_|txt|text_": 0, r"refiner": 1, r"^mid_block": 3, r"^up_blocks": 4, r"": 2}
NOISE_FIRST = re.compile(r"transformer_z_image|ldm\.triposplat\.")  # the Python modules of those that differ
# Each member of these lists runs after the one that has its index in the spatial list beside it.
TEMPORAL = frozenset(("temp_attentions", "motion_modules", "temporal_transformer_blocks"))
# The Python modules, ComfyUI's and then diffusers', of the families whose joint attention has the prompt last.
TEXT_LAST = re.compile(
    r"ldm\.(ernie|genmo|hidream|joyimage|lens|seedvr)\."
    r"|transformer_(ernie|hidream|hunyuan_video|hunyuanimage|joyimage|mochi|motif|nucleus|pan2|sd3|z_image)"
)


def puts_text_last(network: nn.Module) -> bool:
    return any(TEXT_LAST.search(kind.__module__) for kind in type(uncompiled(network)).__mro__)


def find_blocks(network: nn.Module) -> list[str]:
    """The module names of the blocks, in the order that they run. A block's number is its place in this list."""
    network, turns = uncompiled(network), TURNS
    names = _blocks(network, "")
    if hasattr(network, "content_mode_blocks"):  # ComfyUI's Flux 3 runs its text blocks before sampling
        names = [name for name in names if not name.startswith("txt_")]
    if NOISE_FIRST.search(type(network).__module__):
        turns = {r"noise_": -1, **TURNS}
    return sorted(names, key=lambda name: next(turns[turn] for turn in turns if re.search(turn, name)))


def has_softmax(module: nn.Module) -> bool:
    """False for linear attention, which has nothing to quantize."""
    return not re.search("Linear|LiteLA", type(getattr(module, "processor", module)).__name__)


def uncompiled(module: nn.Module) -> nn.Module:
    return getattr(module, "_orig_mod", module)


def _blocks(module: nn.Module, name: str, in_list: bool = False) -> list[str]:
    holds_blocks = isinstance(module, LISTS) and (in_list or bool(BLOCK_LIST.search(name)))
    children, prefix, found = dict(uncompiled(module).named_children()), name and f"{name}.", []
    for key, child in children.items():
        if UNNUMBERED.search(path := prefix + key):
            continue
        if not holds_blocks or _is_stage(child):
            found += _blocks(child, path, holds_blocks)
        elif any(map(_attends, child.modules())):
            found.append(path)
    if not TEMPORAL.isdisjoint(children):
        found.sort(key=lambda path: _index_then_time(*path.removeprefix(prefix).split(".")))
    return found


def _index_then_time(list_name: str, index: str = "", *_: str) -> tuple[int, bool]:
    return int(index) if index.isdigit() else -1, list_name in TEMPORAL


def _is_stage(module: nn.Module) -> bool:
    """A UNet lists its stages as blocks, and they hold the real ones."""
    return isinstance(module, (nn.Sequential, *LISTS)) or hasattr(module, "resnets")


def _attends(module: nn.Module) -> bool:
    kind, has_heads = type(module).__name__, not vars(module).keys().isdisjoint(("heads", "num_heads"))
    return bool(ATTENTION.search(kind)) or (has_heads and "Rotary" not in kind)
