"""Checks two images or two latents and compares them."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from .metrics import Difference, difference, ssim
from .picture import latent_frames, side_by_side
from .visibility import PATCH, Visibility, noticeable_error, visibility


@dataclass
class Comparison:
    difference: Difference
    ssim: float | None  # images only
    visibility: Visibility
    picture: torch.Tensor
    worst: int  # the frame of `picture` in which the eye would notice most
    caption: str  # of that frame

    def rows(self) -> list[list[str]]:
        rows = [
            ["Mean difference", f"{self.difference.mean:.4g}"],
            ["Maximum difference", f"{self.difference.maximum:.4g}"],
            ["PSNR", f"{self.difference.psnr:.2f} dB" if self.difference.maximum else "infinite (identical)"],
        ]
        return rows if self.ssim is None else [*rows, ["SSIM", f"{self.ssim:.4f}"]]


def compare(reference: Any, candidate: Any, amplify: float) -> Comparison:
    """Each is an IMAGE tensor or a LATENT dict."""
    if isinstance(reference, dict) != isinstance(candidate, dict):
        raise ValueError("One input is an image and the other a latent. Connect two images or two latents.")
    if isinstance(reference, dict):
        return compare_latents(streams(reference), streams(candidate), amplify)
    check([reference], [candidate], "images x height x width x channels")
    frames_a, frames_b = reference.unbind(), candidate.unbind()
    whole = difference(frames_a, frames_b, peak=1.0)
    worst, error = _worst(reference, candidate, PATCH)
    return Comparison(
        whole,
        sum(map(ssim, frames_a, frames_b)) / len(frames_a),
        visibility(error) if whole.maximum else Visibility.IDENTICAL,
        side_by_side(reference, candidate, amplify),
        worst,
        _caption({"image": len(reference)}, worst, reference, candidate),  # a video's frames look like any batch
    )


def compare_latents(reference: list[torch.Tensor], candidate: list[torch.Tensor], amplify: float) -> Comparison:
    check(reference, candidate, "batch x channels x size")
    # A latent has no fixed range, so the reference's own stands in.
    low = min(stream.min().item() for stream in reference)
    peak = max(stream.max().item() for stream in reference) - low or 1.0
    frames_a, frames_b = latent_frames(reference[0], low, peak), latent_frames(candidate[0], low, peak)
    whole, batch = difference(reference, candidate, peak), len(reference[0])
    worst, _ = _worst(frames_a, frames_b, patch=1)  # each position stands for a patch of pixels
    caption = _caption({"batch item": batch, "latent frame": len(frames_a) // batch}, worst, frames_a, frames_b)
    if whole.maximum and torch.equal(reference[0].cpu(), candidate[0].cpu()):
        caption = "The pictures are identical, and the audio differs."
    seen = Visibility.LATENTS if whole.maximum else Visibility.IDENTICAL
    return Comparison(whole, None, seen, side_by_side(frames_a, frames_b, amplify), worst, caption)


def _worst(reference: torch.Tensor, candidate: torch.Tensor, patch: int) -> tuple[int, float]:
    errors = (noticeable_error(a, b, patch) for a, b in zip(reference, candidate, strict=True))
    return max(enumerate(errors), key=lambda entry: entry[1])


def _caption(axes: dict[str, int], worst: int, reference: torch.Tensor, candidate: torch.Tensor) -> str:
    """Names one of several frames, with its own figure. `axes` has the name and length of each axis of frames."""
    own = difference([reference[worst]], [candidate[worst]], peak=1.0)
    places = zip(axes.items(), np.unravel_index(worst, tuple(axes.values())), strict=True)
    place = ", ".join(f"{name} {index + 1} of {length}" for (name, length), index in places if length > 1)
    return f"The one that differs most: {place}, at {own.psnr:.1f} dB." if place and own.maximum else ""


def streams(latent: dict[str, Any]) -> list[torch.Tensor]:
    """One tensor, or several for a model that makes video and audio together."""
    samples = latent["samples"]
    return list(samples.unbind()) if samples.is_nested else [samples]


def check(reference: list[torch.Tensor], candidate: list[torch.Tensor], axes: str) -> None:
    sizes = [" and ".join("x".join(map(str, part.shape)) for part in parts) for parts in (reference, candidate)]
    if sizes[0] != sizes[1]:
        raise ValueError(f"The sizes differ: reference is {sizes[0]} and candidate is {sizes[1]} ({axes}).")
    for name, parts in (("reference", reference), ("candidate", candidate)):
        if not all(part.numel() for part in parts):
            raise ValueError(f"The {name} is empty: its size is {sizes[0]} ({axes}).")
        if bad := sum(int((~item.isfinite()).sum()) for part in parts for item in part):
            values = "1 value that is" if bad == 1 else f"{bad:,} values that are"
            raise ValueError(f"The {name} has {values} NaN or infinite, so it cannot be compared.")
