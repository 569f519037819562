"""Checks two images or two latents and compares them."""

from dataclasses import dataclass
from typing import Any

import torch

from .metrics import Difference, difference, ssim
from .picture import latent_frames, side_by_side


@dataclass
class Comparison:
    difference: Difference
    ssim: float | None  # images only
    picture: torch.Tensor
    frame_differences: list[float]  # the mean of each drawn frame, before it is amplified and clamped

    def worst_frame(self) -> int:
        return self.frame_differences.index(max(self.frame_differences))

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
    check([reference], [candidate], "frames x height x width x channels")
    frames_a, frames_b = reference.unbind(), candidate.unbind()
    return Comparison(
        difference(frames_a, frames_b, peak=1.0),
        sum(map(ssim, frames_a, frames_b)) / len(frames_a),
        *side_by_side(reference, candidate, amplify),
    )


def compare_latents(reference: list[torch.Tensor], candidate: list[torch.Tensor], amplify: float) -> Comparison:
    check(reference, candidate, "batch x channels x size")
    # A latent has no fixed range, so the reference's own stands in.
    low = min(stream.min().item() for stream in reference)
    peak = max(stream.max().item() for stream in reference) - low or 1.0
    drawn = side_by_side(latent_frames(reference[0], low, peak), latent_frames(candidate[0], low, peak), amplify)
    return Comparison(difference(reference, candidate, peak), None, *drawn)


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
