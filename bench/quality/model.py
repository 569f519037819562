"""A small video diffusion transformer with Wan 2.1's block. It has no prompt, and so no cross-attention."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from . import video
from .video import CHANNELS, LAYERS, PATCH, TIME_FEATURES, TOKEN_VALUES, WAN_480P, Attend, Grid, VideoModel, modulate

HEADS, HEAD_DIM, HIDDEN = 3, 128, 1024
WIDTH = HEADS * HEAD_DIM
ROTARY_DIMS, ROTARY_BASE = (44, 42, 42), 10000.0


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        linears = {name: nn.Linear(WIDTH, WIDTH) for name in "qkvo"}
        self.self_attn = nn.ModuleDict({**linears, **{f"norm_{name}": nn.RMSNorm(WIDTH, eps=1e-6) for name in "qk"}})
        self.ffn = video.feed_forward(WIDTH, HIDDEN)
        self.modulation = nn.Parameter(torch.zeros(1, 6, WIDTH))

    def forward(self, x: Tensor, time: Tensor, turns: Tensor, attend: Attend, layer: int) -> Tensor:
        shift, gain, gate, ffn_shift, ffn_gain, ffn_gate = (self.modulation + time).chunk(6, 1)
        parts, y = self.self_attn, modulate(x, shift, gain)
        q, k = (parts[f"norm_{name}"](parts[name](y).float()) for name in "qk")
        q, k, v = (t.unflatten(2, (HEADS, HEAD_DIM)) for t in (q, k, parts["v"](y)))
        q, k, v = (t.bfloat16().transpose(1, 2) for t in (video.rotate(q, turns), video.rotate(k, turns), v))
        x = x + parts["o"](attend(q, k, v, layer).transpose(1, 2).flatten(2).float()) * gate
        return x + self.ffn(modulate(x, ffn_shift, ffn_gain)) * ffn_gate


class Head(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.head = nn.Linear(WIDTH, TOKEN_VALUES)
        self.modulation = nn.Parameter(torch.zeros(1, 2, WIDTH))

    def forward(self, x: Tensor, time: Tensor) -> Tensor:
        return self.head(modulate(x, *(self.modulation + time[:, None]).chunk(2, 1)))


class SmallWan(VideoModel):
    name = "wan"
    usual_grid = WAN_480P
    seeds_per_batch = 4  # which make the 12 heads of Wan 1.3B

    def __init__(self) -> None:
        super().__init__()
        self.patch_embedding = nn.Conv3d(CHANNELS, WIDTH, (1, PATCH, PATCH), (1, PATCH, PATCH))
        self.time_embedding = nn.Sequential(nn.Linear(TIME_FEATURES, WIDTH), nn.SiLU(), nn.Linear(WIDTH, WIDTH))
        self.time_projection = nn.Sequential(nn.SiLU(), nn.Linear(WIDTH, 6 * WIDTH))
        self.blocks = nn.ModuleList(Block() for _ in range(LAYERS))
        self.head = Head()

    def forward(self, latent: Tensor, sigma: Tensor, attend: Attend) -> Tensor:
        # As a convolution, cuDNN would round to TF32.
        x = F.linear(video.to_tokens(latent), self.patch_embedding.weight.flatten(1), self.patch_embedding.bias).float()
        time = self.time_embedding(video.time_features(sigma))
        block_time = self.time_projection(time).unflatten(1, (6, WIDTH))
        turns = video.rotary_turns(video.token_places(Grid.of(latent), x.device), ROTARY_DIMS, ROTARY_BASE)
        for layer, block in enumerate(self.blocks):
            x = block(x, block_time, turns, attend, layer)
        return video.from_tokens(self.head(x, time), latent)
