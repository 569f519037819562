"""Tells one checkpoint with its LoRAs from another, by a few of their numbers."""

import zlib
from collections.abc import Iterator
from typing import Any

import torch

TENSORS = 64
NUMBERS = 64  # of each


def fingerprint(patcher: Any) -> str:
    """The same whether or not ComfyUI has merged LoRAs into the model. Profiles store it, so it must not change."""
    named = patcher.model.diffusion_model.named_parameters(prefix="diffusion_model")
    weights = {name.replace("_orig_mod.", ""): weight for name, weight in named}  # as before torch.compile
    unpatched = [patcher.backup[name].weight if name in patcher.backup else weights[name] for name in _spread(weights)]
    patches = [patch[:3] for name in _spread(patcher.patches) for patch in patcher.patches[name]]
    return f"{zlib.crc32(repr(list(_numbers([unpatched, patches]))).encode()):08x}"


def _spread(by_name: dict[str, Any]) -> list[str]:
    # An odd stride, so that it does not meet only the biases or only the weights.
    return sorted(by_name)[:: len(by_name) // TENSORS | 1]


def _numbers(value: Any) -> Iterator[float]:
    if type(value) in (torch.Tensor, torch.nn.Parameter):  # quantized formats are subclasses, and cannot be sliced
        if value.numel() and not value.is_meta:
            first = value.detach()[(0,) * (value.dim() - 1)].flatten()[:NUMBERS]
            yield from first.cpu().to(torch.bfloat16).tolist()
    elif isinstance(value, int | float):
        yield float(value)
    elif isinstance(parts := getattr(value, "weights", value), list | tuple):  # a LoRA keeps its tensors in `weights`
        for part in parts:
            yield from _numbers(part)
