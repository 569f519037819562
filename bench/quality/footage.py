"""Training videos made from photographs: a moving camera, and moving cut-outs in front of it."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .model import BLOCK, PATCH, Grid

# Those that come with scikit-image and are public domain or CC0.
PHOTOGRAPHS = ("astronaut", "chelsea", "coffee", "rocket", "camera", "brick")
SIDE = 320


def photographs() -> Tensor:
    """[photographs, 3, side, side], from -0.5 to 0.5. Needs scikit-image."""
    from skimage import data

    images = (torch.atleast_3d(torch.tensor(getattr(data, name)())).expand(-1, -1, 3) for name in PHOTOGRAPHS)
    planes = (image.permute(2, 0, 1)[None] / 255 - 0.5 for image in images)
    return torch.cat([F.interpolate(image, (SIDE, SIDE), mode="bilinear", antialias=True) for image in planes])


def film(photos: Tensor, batch: int, grid: Grid) -> Tensor:
    """Random videos as blocks of pixels, [batch, frames, values of a block, rows of blocks, columns of blocks]."""
    device, height, width = photos.device, BLOCK * PATCH * grid.rows, BLOCK * PATCH * grid.columns
    centre = torch.tensor([width / 2, height / 2], device=device)
    axes = torch.meshgrid(torch.arange(width, device=device), torch.arange(height, device=device), indexing="xy")
    place = torch.stack(axes, -1) - centre
    clock = (torch.arange(grid.frames, device=device) - grid.frames / 2).view(-1, 1, 1, 1)

    def uniform(count: int = 2) -> Tensor:
        return 2 * torch.rand(batch, 1, 1, 1, count, device=device) - 1

    def shot(moving: Tensor) -> Tensor:
        zoom = (1 + 0.2 * uniform(1)) * (1 + 0.01 * uniform(1) * clock)
        source = (moving * zoom / (SIDE / 2) + 0.5 * uniform()).flatten(1, 2)
        picked = photos[torch.randint(len(photos), (batch,), device=device)]
        return F.grid_sample(picked, source, padding_mode="reflection", align_corners=False).unflatten(2, (-1, height))

    video = shot(place - 4 * clock * uniform())
    for _ in range(1 + grid.rows * grid.columns // 500):
        moving = place - centre * uniform() - 8 * clock * uniform()
        ellipse = (30 * (1 - (moving / (42 + 14 * uniform())).norm(dim=-1))).clamp(0, 1)
        video = torch.lerp(video, shot(moving), ellipse[:, None])
    return F.pixel_unshuffle(video.transpose(1, 2), BLOCK)
