"""A small model's file. Importing this needs safetensors."""

from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from ..contenders import describe
from .model import SmallWan
from .prompted import Prompted
from .video import VideoModel

# Larger matrices are stored as a byte a weight, with a scale for each row.
MAX_FLOATS = 100_000


def save(model: VideoModel, path: Path) -> None:
    stored = {}
    for name, value in model.state_dict().items():
        if value.is_floating_point() and value.numel() > MAX_FLOATS:
            stored[f"{name}:scale"] = value.abs().amax(1, keepdim=True).clamp_min(1e-12) / 127
            value = (value / stored[f"{name}:scale"]).round().to(torch.int8)
        stored[name] = value.contiguous()
    save_file(stored, path)


def load(path: Path) -> VideoModel:
    """Whichever model the file holds."""
    try:
        stored = load_file(path)
        model = Prompted(stored["photos"]) if "photos" in stored else SmallWan()
        state = {name: stored[name].float() * stored.get(f"{name}:scale", 1) for name in model.state_dict()}
        model.load_state_dict(state)
    except (SafetensorError, KeyError, RuntimeError) as error:
        raise ValueError(f"{path} does not hold a small video model: {describe(error)}") from error
    return model.requires_grad_(False)
