"""How much of a difference the eye would notice. The limits are rules of thumb."""

from enum import Enum

import torch
from torch.nn.functional import avg_pool2d

PATCH = 8  # pixels
# One patch draws the eye about as much as a quarter of its error does when that is spread over the whole picture.
PATCH_WEIGHT = 0.25
AS_GOOD = "A picture can differ from stock and be as good: sampling turns any small change into other details."


class Visibility(Enum):
    """What an INT8_DIFFERENCE link carries: a heading, and what it means to the eye."""

    IDENTICAL = "Identical", "No value differs."
    INVISIBLE = "Too small to see", "On average it is one level of 255 or less, and no patch stands out."
    FAINT = "Hard to see", "You may notice a difference when you flip between the two."
    DETAILS = "Visible in the details", "Side by side, you can find places that differ."
    PLAIN = "Plainly different", "Shapes, colours or brightness have changed."
    LATENTS = "The latents differ", "Only the decoded pictures can show whether that is visible."

    def __init__(self, title: str, meaning: str) -> None:
        self.title = title
        self.meaning = meaning
        self.sentence = f"{title}. {meaning}"


# In levels of 255. Spread evenly, they are 48, 36 and 24 dB.
LIMITS = {Visibility.INVISIBLE: 1, Visibility.FAINT: 4, Visibility.DETAILS: 16}


def noticeable_error(reference: torch.Tensor, candidate: torch.Tensor, patch: int) -> float:
    """Of two [height, width, channels] frames: the RMS error, unless that of the worst patch weighs more."""
    squares = (reference.cpu().float() - candidate.cpu().float()).square().mean(dim=-1)
    size = [min(patch, side) for side in squares.shape]
    worst = avg_pool2d(squares[None], size, [max(1, side // 2) for side in size], ceil_mode=True).max()
    return max(squares.mean().sqrt().item(), PATCH_WEIGHT * worst.sqrt().item())


def visibility(error: float) -> Visibility:
    """From the `noticeable_error` of images that differ."""
    return next((grade for grade, limit in LIMITS.items() if 255 * error <= limit), Visibility.PLAIN)
