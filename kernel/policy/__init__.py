"""Who runs each attention call, and why: one policy for ComfyUI and diffusers. Needs only torch."""

from .blocks import find_blocks, puts_text_last
from .call import Call, Shape
from .engine import ENGINES
from .guard import DEFAULT_MAX_ERROR
from .route import EXACT_BACKEND, LADDER, STOCK, Declined, Detour, Place, Route, Site
from .rules import Policy, Settings
from .tally import Tally

__all__ = [
    "DEFAULT_MAX_ERROR",
    "ENGINES",
    "EXACT_BACKEND",
    "LADDER",
    "STOCK",
    "Call",
    "Declined",
    "Detour",
    "Place",
    "Policy",
    "Route",
    "Settings",
    "Shape",
    "Site",
    "Tally",
    "find_blocks",
    "puts_text_last",
]
