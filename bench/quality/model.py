"""A small video diffusion transformer with Wan 2.1's block. It has no prompt, and so no cross-attention."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

HEADS, HEAD_DIM, HIDDEN, LAYERS = 3, 128, 1024, 8
WIDTH = HEADS * HEAD_DIM
CHANNELS = 16  # of the latent: the principal components of a block of pixels
BLOCK = 4  # pixels on a block's side
PATCH = 2  # blocks on a token's side
ROTARY_DIMS = (44, 42, 42)

# Called as (q, k, v, layer) on bf16 [batch, heads, tokens, dim] views of token-major memory.
Attend = Callable[[Tensor, Tensor, Tensor, int], Tensor]


class Grid(NamedTuple):
    """A video's size in tokens."""

    frames: int
    rows: int
    columns: int


WAN_480P = Grid(21, 30, 52)


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        linears = {name: nn.Linear(WIDTH, WIDTH) for name in "qkvo"}
        self.self_attn = nn.ModuleDict({**linears, **{f"norm_{name}": nn.RMSNorm(WIDTH, eps=1e-6) for name in "qk"}})
        self.ffn = nn.Sequential(nn.Linear(WIDTH, HIDDEN), nn.GELU(approximate="tanh"), nn.Linear(HIDDEN, WIDTH))
        self.modulation = nn.Parameter(torch.zeros(1, 6, WIDTH))

    def forward(self, x: Tensor, time: Tensor, turns: Tensor, attend: Attend, layer: int) -> Tensor:
        shift, gain, gate, ffn_shift, ffn_gain, ffn_gate = (self.modulation + time).chunk(6, 1)
        parts, y = self.self_attn, _modulate(x, shift, gain)
        q, k = (_rotate(parts[f"norm_{name}"](parts[name](y).float()), turns) for name in "qk")
        q, k, v = (t.bfloat16().unflatten(2, (HEADS, HEAD_DIM)).transpose(1, 2) for t in (q, k, parts["v"](y)))
        x = x.addcmul(parts["o"](attend(q, k, v, layer).transpose(1, 2).flatten(2).float()), gate)
        return x.addcmul(self.ffn(_modulate(x, ffn_shift, ffn_gain)), ffn_gate)


class Head(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.head = nn.Linear(WIDTH, CHANNELS * PATCH**2)
        self.modulation = nn.Parameter(torch.zeros(1, 2, WIDTH))

    def forward(self, x: Tensor, time: Tensor) -> Tensor:
        return self.head(_modulate(x, *(self.modulation + time[:, None]).chunk(2, 1))).float()


class SmallWan(nn.Module):
    """All but attention is float32, so that attention is the only source of error."""

    to_pixels: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.patch_embedding = nn.Conv3d(CHANNELS, WIDTH, (1, PATCH, PATCH), (1, PATCH, PATCH))
        self.time_embedding = nn.Sequential(nn.Linear(256, WIDTH), nn.SiLU(), nn.Linear(WIDTH, WIDTH))
        self.time_projection = nn.Sequential(nn.SiLU(), nn.Linear(WIDTH, 6 * WIDTH))
        self.blocks = nn.ModuleList(Block() for _ in range(LAYERS))
        self.head = Head()
        self.register_buffer("to_pixels", torch.zeros(CHANNELS, 3 * BLOCK**2))

    def forward(self, latent: Tensor, sigma: Tensor, attend: Attend) -> Tensor:
        """The flow's velocity, for a latent of [batch, channels, frames, height, width]."""
        batch, _, frames, height, width = latent.shape
        grid = Grid(frames, height // PATCH, width // PATCH)
        patches = latent.reshape(batch, CHANNELS, frames, grid.rows, PATCH, grid.columns, PATCH)
        patches = patches.permute(0, 2, 3, 5, 1, 4, 6).reshape(batch, -1, CHANNELS * PATCH**2)
        # As a convolution, cuDNN would round to TF32.
        x = F.linear(patches, self.patch_embedding.weight.flatten(1), self.patch_embedding.bias).float()
        angles = 1000 * sigma[:, None] * _rates(256, x.device)
        time = self.time_embedding(torch.cat([angles.cos(), angles.sin()], 1))
        block_time, turns = self.time_projection(time).unflatten(1, (6, WIDTH)), _turns(grid, x.device)
        for layer, block in enumerate(self.blocks):
            x = block(x, block_time, turns, attend, layer)
        patches = self.head(x, time).view(batch, *grid, PATCH, PATCH, CHANNELS)
        return patches.permute(0, 6, 1, 2, 4, 3, 5).reshape(latent.shape)

    def decode(self, latent: Tensor) -> Tensor:
        """[batch, frames, 3, height, width], from 0 to 1."""
        blocks = torch.einsum("bcfhw,cp->bfphw", latent, self.to_pixels)
        return (F.pixel_shuffle(blocks, BLOCK) + 0.5).clamp(0, 1)


def _modulate(x: Tensor, shift: Tensor, gain: Tensor) -> Tensor:
    return shift.addcmul(F.layer_norm(x, (WIDTH,), eps=1e-6), 1 + gain)


def _rates(dim: int, device: torch.device) -> Tensor:
    return 10000.0 ** -(torch.arange(0, dim, 2, device=device) / dim)


def _turns(grid: Grid, device: torch.device) -> Tensor:
    """The rotary embedding as unit complex numbers, [tokens, 1, head dim / 2]."""
    places = torch.cartesian_prod(*(torch.arange(size, device=device, dtype=torch.float32) for size in grid))
    angles = torch.cat([places[:, axis, None] * _rates(dim, device) for axis, dim in enumerate(ROTARY_DIMS)], 1)
    return torch.complex(angles.cos(), angles.sin())[:, None]


def _rotate(x: Tensor, turns: Tensor) -> Tensor:
    pairs = torch.view_as_complex(x.unflatten(2, (HEADS, -1, 2)))
    return torch.view_as_real(pairs * turns).flatten(2)
