"""Differences between two batches, taken one item at a time so that a long video needs little memory."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch.nn.functional import conv2d


@dataclass
class Difference:
    mean: float
    maximum: float
    psnr: float  # dB; infinite for equal inputs


def difference(reference: Sequence[torch.Tensor], candidate: Sequence[torch.Tensor], peak: float) -> Difference:
    """`peak` is the range of values that PSNR is relative to."""
    absolute = squared = maximum = 0.0
    for a, b in zip(reference, candidate, strict=True):
        error = (a.cpu().double() - b.cpu().double()).abs()
        absolute += error.sum().item()
        squared += error.square().sum().item()
        maximum = max(maximum, error.max().item())
    count = sum(item.numel() for item in reference)
    psnr = 10 * math.log10(peak**2 * count / squared) if squared else math.inf
    return Difference(absolute / count, maximum, psnr)


def ssim(reference: torch.Tensor, candidate: torch.Tensor) -> float:
    """Of two [height, width, channels] images in 0..1, with the usual Gaussian window: 11 pixels, sigma 1.5."""
    a, b = (image.cpu().float().movedim(-1, 0) for image in (reference, candidate))
    size = min(11, *a.shape[1:])
    window = torch.exp(-((torch.arange(size) - (size - 1) / 2) ** 2) / (2 * 1.5**2))
    window = (window / window.sum()).repeat(len(a), 1, 1, 1)

    def blur(planes: torch.Tensor) -> torch.Tensor:
        return conv2d(conv2d(planes, window, groups=len(a)), window.mT, groups=len(a))

    mean_a, mean_b = blur(a), blur(b)
    product, squares = mean_a * mean_b, mean_a**2 + mean_b**2
    luminance = (2 * product + 0.01**2) / (squares + 0.01**2)
    structure = (2 * (blur(a * b) - product) + 0.03**2) / (blur(a * a + b * b) - squares + 0.03**2)
    return (luminance * structure).mean().item()
