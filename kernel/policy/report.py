"""A tally in sentences."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from typing import Any

from .block_list import spans
from .route import STOCK

ROUTES = {"fast": "dense attention", "accurate": '"accurate"', STOCK: "PyTorch's attention"}


def percent(share: float) -> str:
    """Never rounded to all or nothing."""
    return "under 1%" if 0 < share <= 0.005 else "over 99%" if 0.995 <= share < 1 else f"{share:.0%}"


def count_line(calls: dict[str, Any]) -> str:
    """From `Tally.calls`."""
    total = calls["int8_calls"] + calls["declined_calls"]
    line = f"INT8 did {percent(calls['int8_share'])} of attention's work. " if calls["share_is_known"] else ""
    line += f"{calls['int8_calls']} of {total} calls ran in INT8"
    if calls["int8"]:
        routes = _totals(("sparse " * row["sparse"] + row["precision"], "", row["calls"]) for row in calls["int8"])
        line += f" on {' and '.join(calls['kernels'])} ({routes})"
    line += f", {calls['declined_calls']} declined"
    reasons = _totals((row["reason"].rstrip("."), f" on {row['backend']}", row["calls"]) for row in calls["declined"])
    return f"{line} ({reasons})." if reasons else f"{line}."


def measured_line(findings: dict[str, Any]) -> str:
    """From `Tally.findings`. Empty if nothing was measured."""
    if findings["error"] is None:
        return ""
    line = "Measured error {error:.1%}, at worst {worst_error:.1%}, gain {gain:.2%}."
    if findings["density"] is not None:
        line += " Sparse calls computed {density:.0%} of their tiles, with {sparse_error:.1%} error."
    return line.format_map(findings)


def move_lines(findings: dict[str, Any]) -> list[str]:
    """From `Tally.findings`. A block that moved twice is named once, where it ended."""
    ended = {move["block"]: move["to"] for move in findings["demoted"]}
    lines = []
    for route in dict.fromkeys(ended.values()):
        blocks = [block for block in ended if ended[block] == route and block is not None]
        where = f"block{'s' * (len(blocks) > 1)} {spans(blocks)}" if blocks else "some attention calls"
        to = "a tighter tolerance" if "sparse" in route else ROUTES[route]
        lines.append(f"The guard found too much error in {where}, and switched to {to} there.")
    return lines


def _totals(rows: Iterable[tuple[str, str, int]]) -> str:
    totals: Counter[tuple[str, str]] = Counter()
    for label, suffix, calls in rows:
        totals[label, suffix] += calls
    return "; ".join(f"{label}: {calls}{suffix}" for (label, suffix), calls in totals.most_common())
