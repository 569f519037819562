"""Fits a profile of release 0.1 to a model's blocks.

That release gave a number to each self-attention call of a model that does not label its blocks. So LTX-2's video and
audio halves had one each, as had the two attentions in SD3.5 Medium's first blocks, and the optional refiners.
"""

import itertools
from dataclasses import replace

from torch import nn

from ...kernel.policy import LADDER
from ..schedules.profile import Level, Profile

# The optional refiner that runs after each of these.
OPTIONAL_REFINERS = {"context_refiner": "siglip_refiner", "noise_refiner": "ref_image_refiner"}


def renumbered(profile: Profile, network: nn.Module, blocks: list[str]) -> tuple[Profile, list[str]]:
    """The profile with one entry for each block, and a warning if its entries could not be placed."""
    entries = len(profile.levels[0].scales)
    if entries == len(blocks) or not blocks:
        return profile, []
    counts = [_self_attentions(network, name) for name in blocks]
    if sum(counts) != entries and entries % len(blocks) == 0:
        counts = [entries // len(blocks)] * len(blocks)
    if sum(counts) == entries:
        parts = [range(*ends) for ends in itertools.pairwise(itertools.accumulate(counts, initial=0))]
        warnings = []
    else:
        parts = [range(entries)] * len(blocks)
        warnings = [
            f"The profile has {entries} entries for this model's {len(blocks)} blocks, so every block gets the most "
            "exact of them. Run INT8 Calibrate again."
        ]
    return replace(
        profile, levels=tuple(_merged(level, parts, profile.error_budget) for level in profile.levels)
    ), warnings


def _self_attentions(network: nn.Module, name: str) -> int:
    block, (list_name, _, index) = network.get_submodule(name), name.rpartition(".")
    count = 1 + (hasattr(block, "audio_attn1") or hasattr(getattr(block, "x_block", None), "attn2"))
    if list_name in OPTIONAL_REFINERS and int(index) == len(getattr(network, list_name)) - 1:
        count += len(getattr(network, OPTIONAL_REFINERS[list_name], None) or ())
    return count


def _merged(level: Level, parts: list[range], budget: float) -> Level:
    """Each block gets the most exact of its entries, and keeps a scale only if all that were measured agree on it."""
    scales, precisions, errors = [], [], []
    for part in parts:
        measured = {i: error for i in part if (error := level.errors[i]) is not None}
        choices, worst = {level.scales[i] for i in measured or part}, max(measured.values(), default=None)
        rung = max(LADDER.index(level.precisions[i]) for i in part)
        if len(choices) > 1 and (worst or 0) > budget:  # the cheapest precision met the budget only with its scale
            rung = max(rung, 1)
        scales.append(choices.pop() if len(choices) == 1 else 1.0)
        precisions.append(LADDER[rung])
        errors.append(worst)
    return replace(level, scales=tuple(scales), precisions=tuple(precisions), errors=tuple(errors))
