"""A profile's errors by block and noise level, as panel data and as a picture."""

from collections import Counter
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageDraw

from ...kernel.policy import LADDER
from ..schedules.profile import Profile

# Dark blue at no error, through teal at the budget, to yellow at twice the budget.
COLOURS = np.array([(30, 30, 90), (35, 145, 140), (250, 230, 40)])
BACKGROUND, UNMEASURED, INK = (24, 24, 24), (70, 70, 70), (230, 230, 230)
LEFT, TOP, MARGIN, BOTTOM = 64, 48, 16, 52
WIDTH, HEIGHT = 720, 360  # of the grid, roughly


def heat_map_data(profile: Profile) -> dict[str, Any]:
    levels = profile.levels
    routes = Counter(precision for level in levels for precision in level.precisions)
    shares = ", ".join(f"{routes[route] / routes.total():.0%} {route}" for route in LADDER)
    scaled = sum(scale != 1 for level in levels for scale in level.scales)
    gain = max((gain for level in levels for gain in level.gains if gain is not None), default=0)
    return {
        "sigmas": [level.sigma for level in levels],
        "blocks": len(levels[0].scales),
        "budget": profile.error_budget,
        "errors": [list(level.errors) for level in levels],
        "gains": [list(level.gains) for level in levels],
        "scales": [list(level.scales) for level in levels],
        "precisions": [list(level.precisions) for level in levels],
        "text": f"Within {profile.error_budget:.1%} error: {shares}. "
        f"A scale other than 1 helps in {scaled} of {routes.total()} entries. "
        f'The largest gain (bias) of "fast" is {gain:.2%}.',
    }


def heat_map_image(profile: Profile) -> torch.Tensor:
    """A ComfyUI IMAGE with a row per noise level and a column per block."""
    levels, budget = profile.levels, profile.error_budget
    blocks = len(levels[0].errors)
    cell_x, cell_y = max(2, WIDTH // blocks), max(2, HEIGHT // len(levels))
    right, bottom = LEFT + blocks * cell_x, TOP + len(levels) * cell_y
    image = Image.new("RGB", (right + MARGIN, bottom + BOTTOM), BACKGROUND)
    draw = ImageDraw.Draw(image)
    draw.text((LEFT, 8), f'{profile.model}: error of "fast" in the worst head, by block', fill=INK)
    draw.text((8, TOP - 16), "sigma", fill=INK)
    for block in range(0, blocks, -(-24 // cell_x)):
        draw.text((LEFT + block * cell_x + cell_x // 2 - 4, TOP - 16), str(block), fill=INK)
    for row, level in enumerate(levels):
        y = TOP + row * cell_y
        if row % -(-14 // cell_y) == 0:
            draw.text((8, y + cell_y // 2 - 6), f"{level.sigma:.3g}", fill=INK)
        for block, error in enumerate(level.errors):
            x = LEFT + block * cell_x
            draw.rectangle(
                (x, y, x + cell_x - 2, y + cell_y - 2), UNMEASURED if error is None else _colour(error / budget)
            )
    for x in range(LEFT, right):
        draw.line((x, bottom + 12, x, bottom + 24), _colour(2 * (x - LEFT) / (right - LEFT)))
    for x, label in (
        (LEFT, "0"),
        ((LEFT + right) // 2 - 30, f"{budget:.1%} (budget)"),
        (right - 30, f"{2 * budget:.1%}"),
    ):
        draw.text((x, bottom + 28), label, fill=INK)
    return torch.from_numpy(np.asarray(image, dtype=np.float32) / 255)[None]


def _colour(share_of_budget: float) -> tuple[int, ...]:
    return tuple(int(np.interp(share_of_budget, (0, 1, 2), channel)) for channel in COLOURS.T)
