"""Trains a small model by flow matching, for a set time."""

import time
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from .footage import film
from .model import SmallWan
from .prompted import Prompted
from .scenes import stage
from .video import CHANNELS, WAN_480P, Grid, VideoModel, encode

Lesson = tuple[int, Grid]  # batch size, and the size of its videos
Loss = Callable[[int, Grid], Tensor]  # of a new random batch

LESSONS: tuple[Lesson, Lesson, Lesson] = ((24, Grid(6, 16, 16)), (4, Grid(10, 24, 32)), (1, WAN_480P))
BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
PEAK_RATE = 2e-3
EMPTY_PROMPTS = 0.15  # their share, which teaches the other half of CFG
FITTED: Lesson = (64, Grid(2, 16, 16))  # the videos that the latent is fitted to


def train(name: str, photos: Tensor, seconds: float, progress: Callable[[float, str], None]) -> VideoModel:
    """A model trained on the device that holds `photos`. `progress` is told the share done, and the loss."""
    torch.manual_seed(0)
    model, loss = _prompted(photos) if name == Prompted.name else _wan(photos)
    parameters = model.get_submodule("blocks").parameters()
    matrices: list[Tensor] = [parameter for parameter in parameters if parameter.ndim == 2]
    others = [parameter for parameter in model.parameters() if all(parameter is not matrix for matrix in matrices)]
    muon, adam = Muon(matrices), torch.optim.AdamW(others, betas=(0.9, 0.98), weight_decay=0)
    began, step, done = time.monotonic(), 0, 0.0
    while done < 1:
        model.zero_grad()
        losses = []
        for weight, lesson in zip((1, 0.5), _lessons(step, done), strict=False):
            losses.append(loss(*lesson))
            (weight * losses[-1]).backward()
        if not torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).isfinite():
            raise ValueError(f"Training diverged at step {step}.")
        adam.param_groups[0]["lr"] = rate = PEAK_RATE * min((step + 1) / 100, 1, (1 - done) / 0.75)
        adam.step()
        muon.step(rate)
        step, done = step + 1, (time.monotonic() - began) / seconds
        progress(min(done, 1), f"training: step {step}, loss {losses[0].item():.3f}")
    return model


def _wan(photos: Tensor) -> tuple[VideoModel, Loss]:
    model = SmallWan().to(photos.device)
    from_pixels = _fit_latent(model, film(photos, *FITTED))
    _silence(model.time_projection, model.head)
    return model, lambda batch, grid: _loss(model, encode(film(photos, batch, grid), from_pixels))


def _prompted(photos: Tensor) -> tuple[VideoModel, Loss]:
    model = Prompted((255 * (photos + 0.5)).round().byte()).to(photos.device)
    model.from_pixels.copy_(_fit_latent(model, stage(photos, *FITTED, None)[0]))
    _silence(model.time_projection, model.time_head, model.head)

    def loss(batch: int, grid: Grid) -> Tensor:
        latent, facts = model.scenes(batch, grid)
        told = torch.rand(batch, 1, device=facts.device) > EMPTY_PROMPTS
        return _loss(model, latent[:, :, 1:], reference=latent[:, :, :1], facts=facts * told)

    return model, loss


def _silence(*modules: torch.nn.Module) -> None:
    """So that each block starts as the identity, and the model predicts nothing."""
    for module in modules:
        for parameter in module.parameters():
            torch.nn.init.zeros_(parameter)


def _fit_latent(model: VideoModel, videos: Tensor) -> Tensor:
    """Set the model's decoder to the principal components of pixel blocks, and return the encoder."""
    blocks = videos.movedim(2, -1).flatten(0, -2)
    power, basis = (part[..., -CHANNELS:] for part in torch.linalg.eigh(blocks.T @ blocks / len(blocks)))
    gain = power**-0.25 / power.sqrt().mean().sqrt()  # half whitened, to a mean square of 1
    model.to_pixels.copy_((basis / gain).T)
    return basis * gain


def _lessons(step: int, done: float) -> Sequence[Lesson]:
    """Short videos are always there: a long one alone has a single noise level, and so a noisy gradient."""
    short, medium, long = LESSONS
    if done < 0.35:
        return [short]
    return [short, long if done > 0.55 and step % 2 else medium]


def _loss(model: VideoModel, clean: Tensor, **conditions: Tensor) -> Tensor:
    sigma, noise = (1.2 * torch.randn(len(clean), device=clean.device) + 0.9).sigmoid(), torch.randn_like(clean)
    noisy = torch.lerp(clean, noise, sigma.view(-1, 1, 1, 1, 1))
    with torch.autocast(clean.device.type, torch.bfloat16), sdpa_kernel(BACKENDS):
        velocity = model(noisy, sigma, lambda q, k, v, _: F.scaled_dot_product_attention(q, k, v), **conditions)
    return F.mse_loss(velocity, noise - clean)


class Muon:
    """Orthogonalized momentum, over stacks of matrices of one shape. Torch has its own only from 2.9."""

    def __init__(self, matrices: list[Tensor]) -> None:
        shapes = dict.fromkeys(matrix.shape for matrix in matrices)
        self._stacks = [[matrix for matrix in matrices if matrix.shape == shape] for shape in shapes]
        self._momenta = [stack[0].new_zeros(len(stack), *stack[0].shape) for stack in self._stacks]

    @torch.no_grad()
    def step(self, rate: float) -> None:
        for stack, momentum in zip(self._stacks, self._momenta, strict=True):
            gradient = torch.stack([matrix.grad for matrix in stack if matrix.grad is not None])
            update = _orthogonalized(gradient.lerp(momentum.lerp_(gradient, 0.05), 0.95))
            size = 0.2 * max(update.shape[1:]) ** 0.5  # that of Adam's updates, so that one rate serves both
            for matrix, change in zip(stack, update, strict=True):
                matrix.mul_(1 - 0.05 * rate).sub_(change, alpha=rate * size)


def _orthogonalized(x: Tensor) -> Tensor:
    """Five Newton-Schulz steps, which bring every singular value near 1."""
    if x.shape[1] > x.shape[2]:
        return _orthogonalized(x.mT).mT
    x = (x / (x.norm(dim=(1, 2), keepdim=True) + 1e-7)).bfloat16()
    for _ in range(5):
        gram = x @ x.mT
        x = 3.4445 * x + (-4.775 * gram + 2.0315 * gram @ gram) @ x
    return x.float()
