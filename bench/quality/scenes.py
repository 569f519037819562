"""The prompted model's world: turned and tinted photographs, which move and are lit as a few facts say."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .video import BLOCK, PATCH, Grid

# The camera's pace, the cut-outs' pace, the light's change in each colour, and one that means nothing.
FACTS = 8
CAMERA, CUT_OUTS, LIGHT = slice(0, 2), slice(2, 4), slice(4, 7)


def stage(photos: Tensor, batch: int, grid: Grid, generator: torch.Generator | None) -> tuple[Tensor, Tensor]:
    """Videos of a reference frame and the grid's frames, as blocks of pixels; and their facts, from -1 to 1."""
    device, frames = photos.device, 1 + grid.frames
    place, centre = pixel_places(grid, device)
    clock = torch.arange(frames, device=device).view(-1, 1, 1, 1)

    def uniform(*shape: int) -> Tensor:
        return 2 * torch.rand(batch, *shape, device=device, generator=generator) - 1

    def layer(number: int, pace: Tensor) -> tuple[Tensor, Tensor]:
        """A picture, and the ellipse that is cut out of it. Number 0 is the background."""
        moving = place - uniform(1, 1, 1, 2) * centre * (number > 0) - clock * pace
        turn = 3.14 * uniform(1, 1, 1) + 0.02 * number**0.5 * uniform(1, 1, 1) * clock[..., 0]
        (x, y), cos, sin = moving.unbind(-1), turn.cos(), turn.sin()
        turned = torch.stack([x * cos - y * sin, x * sin + y * cos], -1)
        source = turned * (1 + 0.4 * uniform(1, 1, 1, 1)) / 140 + 0.6 * uniform(1, 1, 1, 2)
        picture = project(photos[torch.randint(len(photos), (batch,), device=device, generator=generator)], source)
        tinted = picture * (0.8 + 0.25 * uniform(3, 1, 1, 1)) + 0.1 * uniform(3, 1, 1, 1)
        return tinted, ellipse(moving, 38 + 16 * uniform(1, 1, 1, 2))

    facts = uniform(FACTS)
    paces = 6 * facts[:, None, None, None]
    video, _ = layer(0, paces[..., CAMERA])
    for number in range(1, 3 + grid.rows * grid.columns // 400):
        video = torch.lerp(video, *layer(number, paces[..., CUT_OUTS] + 5 * uniform(1, 1, 1, 2)))
    # The light changes partly as the facts say, and partly by chance: both need attention from afar.
    time = clock.view(-1)
    light = 0.1 * facts[:, LIGHT, None] * (time / 4).tanh() + 0.05 * uniform(1, frames) * (time > 0)
    return F.pixel_unshuffle((video + light[..., None, None]).transpose(1, 2), BLOCK), facts


def pixel_places(grid: Grid, device: torch.device) -> tuple[Tensor, Tensor]:
    """Each pixel's x and y from the frame's centre, and that centre."""
    height, width = BLOCK * PATCH * grid.rows, BLOCK * PATCH * grid.columns
    centre = torch.tensor([width / 2, height / 2], device=device)
    axes = torch.meshgrid(torch.arange(width, device=device), torch.arange(height, device=device), indexing="xy")
    return torch.stack(axes, -1) - centre, centre


def project(photos: Tensor, source: Tensor) -> Tensor:
    """[batch, 3, frames, height, width], from each pixel's place in its photograph, where the edges are -1 and 1."""
    rows = F.grid_sample(photos, source.flatten(1, 2), padding_mode="reflection", align_corners=False)
    return rows.unflatten(2, source.shape[1:3])


def ellipse(places: Tensor, radii: Tensor) -> Tensor:
    return (30 * (1 - (places / radii).norm(dim=-1))).clamp(0, 1)[:, None]
