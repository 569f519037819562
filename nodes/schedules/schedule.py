"""What travels on a schedule link: a typed list of scales, or a calibrated profile."""

import re
from typing import Any

from .profile import Profile
from .scales import ScaleList

Schedule = ScaleList | Profile


def parse_schedule(text: str) -> Schedule:
    text = re.sub(r"^\s*```[a-z]*|```\s*$", "", text.lstrip("\ufeff"))  # a code fence, copied from a chat
    return Profile.from_json(text) if re.match(r'\s*\{\s*"', text) else ScaleList.parse(text)


def describe(schedule: Schedule) -> dict[str, Any]:
    """What the node's panel draws."""
    if isinstance(schedule, Profile):
        text = f"Profile of {schedule.model} at {len(schedule.levels)} noise levels"
        return {"kind": "profile", "scales": [min(level.scales) for level in schedule.levels], "text": text}
    scales = schedule.scales
    text = f"{len(scales)} scales, {min(scales):g} to {max(scales):g}" if scales[1:] else f"Constant {scales[0]:g}"
    return {"kind": "list", "scales": list(scales), "text": text}
