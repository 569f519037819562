"""Training videos made from photographs: a moving camera, and moving cut-outs in front of it."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .scenes import ellipse, pixel_places, project
from .video import BLOCK, Grid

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
    device = photos.device
    place, centre = pixel_places(grid, device)
    clock = (torch.arange(grid.frames, device=device) - grid.frames / 2).view(-1, 1, 1, 1)

    def uniform(count: int = 2) -> Tensor:
        return 2 * torch.rand(batch, 1, 1, 1, count, device=device) - 1

    def shot(moving: Tensor) -> Tensor:
        zoom = (1 + 0.2 * uniform(1)) * (1 + 0.01 * uniform(1) * clock)
        source = moving * zoom / (SIDE / 2) + 0.5 * uniform()
        return project(photos[torch.randint(len(photos), (batch,), device=device)], source)

    video = shot(place - 4 * clock * uniform())
    for _ in range(1 + grid.rows * grid.columns // 500):
        moving = place - centre * uniform() - 8 * clock * uniform()
        cover = ellipse(moving, 42 + 14 * uniform())
        video = torch.lerp(video, shot(moving), cover)
    return F.pixel_unshuffle(video.transpose(1, 2), BLOCK)
