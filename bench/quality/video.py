"""What the small video models have in common: a latent of pixel blocks, tokens of patches, and their layers' parts."""

from collections.abc import Callable, Sequence
from typing import ClassVar, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

LAYERS = 8
CHANNELS = 16  # of the latent: the principal components of a block of pixels
BLOCK = 4  # pixels on a block's side
PATCH = 2  # blocks on a token's side
TOKEN_VALUES = CHANNELS * PATCH**2
TIME_FEATURES = 256

# Called as (q, k, v, layer) on bf16 [batch, heads, tokens, dim] views of token-major memory.
Attend = Callable[[Tensor, Tensor, Tensor, int], Tensor]
# The flow's velocity, called as (latent, sigma, attend). A latent is [batch, channels, frames, height, width].
Predict = Callable[[Tensor, Tensor, Attend], Tensor]


class Grid(NamedTuple):
    """A video's size in tokens."""

    frames: int
    rows: int
    columns: int

    @classmethod
    def of(cls, latent: Tensor) -> "Grid":
        return cls(latent.shape[2], latent.shape[3] // PATCH, latent.shape[4] // PATCH)

    def noise(self, seed: int) -> Tensor:
        size = (CHANNELS, self.frames, PATCH * self.rows, PATCH * self.columns)
        return torch.randn(size, generator=torch.Generator().manual_seed(seed))


WAN_480P = Grid(21, 30, 52)


class VideoModel(nn.Module):
    """All but attention is float32, so that attention is the only source of error."""

    name: ClassVar[str]
    usual_grid: ClassVar[Grid]
    seeds_per_batch: ClassVar[int]
    to_pixels: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("to_pixels", torch.zeros(CHANNELS, 3 * BLOCK**2))

    def predictor(self, seeds: Sequence[int], grid: Grid, dropped: int) -> Predict:
        """What a sampler calls at each step. `dropped` shortens the empty prompt of a model that has one."""
        return self

    def decode(self, latent: Tensor) -> Tensor:
        """[batch, frames, 3, height, width], from 0 to 1."""
        blocks = torch.einsum("bcfhw,cp->bfphw", latent, self.to_pixels)
        return (F.pixel_shuffle(blocks, BLOCK) + 0.5).clamp(0, 1)


def encode(blocks: Tensor, from_pixels: Tensor) -> Tensor:
    """The latent of [batch, frames, values of a block, rows of blocks, columns of blocks]."""
    return torch.einsum("bfphw,pc->bcfhw", blocks, from_pixels)


def to_tokens(latent: Tensor) -> Tensor:
    grid = Grid.of(latent)
    patches = latent.reshape(-1, CHANNELS, grid.frames, grid.rows, PATCH, grid.columns, PATCH)
    return patches.permute(0, 2, 3, 5, 1, 4, 6).reshape(len(latent), -1, TOKEN_VALUES)


def from_tokens(tokens: Tensor, like: Tensor) -> Tensor:
    patches = tokens.float().view(-1, *Grid.of(like), PATCH, PATCH, CHANNELS)
    return patches.permute(0, 6, 1, 2, 4, 3, 5).reshape(like.shape)


def time_features(sigma: Tensor) -> Tensor:
    angles = 1000 * sigma[:, None] * _rates(TIME_FEATURES, 10000.0, sigma.device)
    return torch.cat([angles.cos(), angles.sin()], 1)


def modulate(x: Tensor, shift: Tensor, gain: Tensor) -> Tensor:
    return F.layer_norm(x, x.shape[-1:], eps=1e-6) * (1 + gain) + shift


def feed_forward(width: int, hidden: int) -> nn.Module:
    return nn.Sequential(nn.Linear(width, hidden), nn.GELU(approximate="tanh"), nn.Linear(hidden, width))


def token_places(grid: Grid, device: torch.device) -> Tensor:
    """[tokens, 3]: frame, row and column."""
    return torch.cartesian_prod(*(torch.arange(size, device=device, dtype=torch.float32) for size in grid))


def rotary_turns(places: Tensor, dims: Sequence[int], base: float) -> Tensor:
    """Unit complex numbers, [tokens, 1, head dim / 2]. Each axis of the places turns its `dims` of a head."""
    angles = torch.cat([places[:, axis, None] * _rates(dim, base, places.device) for axis, dim in enumerate(dims)], 1)
    return torch.complex(angles.cos(), angles.sin())[:, None]


def rotate(x: Tensor, turns: Tensor) -> Tensor:
    """Of [batch, tokens, heads, head dim]."""
    return torch.view_as_real(torch.view_as_complex(x.unflatten(3, (-1, 2))) * turns).flatten(3)


def _rates(dim: int, base: float, device: torch.device) -> Tensor:
    return base ** -(torch.arange(0, dim, 2, device=device) / dim)
