"""A small video model with CFG, whose one sequence holds a prompt, a clean reference frame and then the video."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from . import video
from .scenes import FACTS, stage
from .video import BLOCK, CHANNELS, LAYERS, TIME_FEATURES, TOKEN_VALUES, Attend, Grid, Predict, VideoModel, modulate

WIDTH, HIDDEN = 512, 768
WORDS = 128  # tokens of the prompt. The first ones carry a scene's facts.
HEAD_DIMS = (128, 64)  # of even and odd layers
ROTARY_DIMS, ROTARY_BASE = {128: (16, 56, 56), 64: (16, 24, 24)}, 256.0
CFG = 4.0


class Block(nn.Module):
    def __init__(self, head_dim: int) -> None:
        super().__init__()
        self.head_dim = head_dim
        self.q, self.k, self.v, self.o = (nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.norm_q, self.norm_k = (nn.RMSNorm(head_dim, eps=1e-6) for _ in range(2))
        self.ffn = video.feed_forward(WIDTH, HIDDEN)
        self.modulation = nn.Parameter(torch.zeros(1, 6, WIDTH))

    def forward(self, x: Tensor, time: Tensor, turns: dict[int, Tensor], attend: Attend, layer: int) -> Tensor:
        shift, gain, gate, ffn_shift, ffn_gain, ffn_gate = (self.modulation + time).chunk(6, 1)
        y = modulate(x, shift, gain)
        q, k, v = (part(y).unflatten(2, (-1, self.head_dim)) for part in (self.q, self.k, self.v))
        q, k = (video.rotate(t, turns[self.head_dim]) for t in (self.norm_q(q.float()), self.norm_k(k.float())))
        q, k, v = (t.bfloat16().transpose(1, 2) for t in (q, k, v))
        x = x + self.o(attend(q, k, v, layer).transpose(1, 2).flatten(2).float()) * gate
        return x + self.ffn(modulate(x, ffn_shift, ffn_gain)) * ffn_gate


class Prompted(VideoModel):
    name = "prompted"
    usual_grid = Grid(20, 30, 52)  # Wan's at 480p, with the reference frame
    seeds_per_batch = 2
    from_pixels: Tensor
    photos: Tensor

    def __init__(self, photos: Tensor) -> None:
        """Its reference frames are made of `photos`, which are bytes: [photographs, 3, side, side]."""
        super().__init__()
        self.video_in, self.reference_in = (nn.Linear(TOKEN_VALUES, WIDTH) for _ in range(2))
        self.words = nn.Parameter(0.3 * torch.randn(WORDS, WIDTH))
        self.facts = nn.Parameter(0.5 * torch.randn(FACTS, WIDTH))
        first, second = (nn.Linear(TIME_FEATURES, TIME_FEATURES) for _ in range(2))
        self.time_embedding = nn.Sequential(first, nn.SiLU(), second, nn.SiLU())
        self.time_projection, self.time_head = (nn.Linear(TIME_FEATURES, parts * WIDTH) for parts in (6, 2))
        self.blocks = nn.ModuleList(Block(HEAD_DIMS[layer % 2]) for layer in range(LAYERS))
        self.head = nn.Linear(WIDTH, TOKEN_VALUES)
        self.register_buffer("from_pixels", torch.zeros(3 * BLOCK**2, CHANNELS))
        self.register_buffer("photos", photos)

    def forward(
        self, latent: Tensor, sigma: Tensor, attend: Attend, reference: Tensor, facts: Tensor, dropped: int = 0
    ) -> Tensor:
        """`facts` is [batch, FACTS], and zero for the empty prompt. `dropped` takes tokens off the prompt's end."""
        grid, length = Grid.of(latent), WORDS - dropped
        words = self.words + F.pad(facts[..., None] * self.facts, (0, 0, 0, WORDS - FACTS))
        frames = self.reference_in(video.to_tokens(reference)).float(), self.video_in(video.to_tokens(latent)).float()
        x = torch.cat([words[:, :length], *frames], 1)
        time = self.time_embedding(video.time_features(sigma))
        block_time = self.time_projection(time).float().unflatten(1, (6, WIDTH))
        places = F.pad(video.token_places(grid._replace(frames=1 + grid.frames), x.device), (0, 0, length, 0))
        turns = {dim: video.rotary_turns(places, dims, ROTARY_BASE) for dim, dims in ROTARY_DIMS.items()}
        for layer, block in enumerate(self.blocks):
            x = block(x, block_time, turns, attend, layer)
        x = modulate(x[:, length + grid.rows * grid.columns :], *self.time_head(time)[:, None].chunk(2, 2))
        return video.from_tokens(self.head(x), latent)

    def scenes(self, batch: int, grid: Grid, generator: torch.Generator | None = None) -> tuple[Tensor, Tensor]:
        """Random latents with a reference frame ahead of the grid's frames, and their facts."""
        blocks, facts = stage(self.photos.float() / 255 - 0.5, batch, grid, generator)
        return video.encode(blocks, self.from_pixels), facts

    def predictor(self, seeds: Sequence[int], grid: Grid, dropped: int) -> Predict:
        """A seed also chooses the reference frame and the prompt. Prompts of one length share a batch."""
        generators = (torch.Generator(self.photos.device).manual_seed(seed) for seed in seeds)
        scenes = [self.scenes(1, grid._replace(frames=0), generator) for generator in generators]
        reference, facts = (torch.cat(parts) for parts in zip(*scenes, strict=True))

        def predict(latent: Tensor, sigma: Tensor, attend: Attend) -> Tensor:
            if dropped:
                prompted = self(latent, sigma, attend, reference, facts)
                empty = self(latent, sigma, attend, reference, 0 * facts, dropped)
            else:
                latents, references = (torch.cat([t, t]) for t in (latent, reference))
                prompted, empty = self(latents, sigma, attend, references, torch.cat([facts, 0 * facts])).chunk(2)
            return empty + CFG * (prompted - empty)

        return predict
