"""What the log and the node say after a sampler run."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

from ..schedules.profile import LADDER
from .router import Router

NO_CALLS = (
    "no attention call reached the node. This model does not use ComfyUI's attention hook, "
    "or another node has replaced its attention."
)


def summarize(router: Router) -> dict[str, Any]:
    counts, guard = router.tally.as_dict(), router.guard
    demoted, errors = (guard.demoted, guard.errors) if guard else ([], [])
    warnings, moves = list(router.notes), []
    moved: set[int] = set()
    for route in reversed(LADDER[1:]):  # a block that moved twice is named once, where it ended
        if blocks := {move["block"] for move in demoted if move["to"] == route} - moved:
            moved |= blocks
            moves.append(f"Over max_error and moved to {route}: block{'s' * (len(blocks) > 1)} {spans(blocks)}.")
    count = len(router.block_numbers)
    if count and (missing := router.settings.exact_blocks.missing(count)):
        names = ", ".join(map(str, missing))
        warnings.append(f"exact_blocks names {names}, but the model has blocks 0 to {count - 1}.")
    for name in router.settings.exact_blocks.backwards(count):
        warnings.append(f'exact_blocks: the range "{name}" runs backwards in a model of {count} blocks, and is empty.')
    return {
        **counts,
        "level": "ok" if counts["int8_calls"] and not warnings else "warning",
        "text": count_line(counts),
        "notes": warnings + moves,
        "demoted": demoted,
        "probes": len(errors) + len(demoted),
        "worst_error": max(errors, default=None),
        "repeats": router.repeats,
    }


def count_line(counts: dict[str, Any]) -> str:
    total = counts["int8_calls"] + counts["declined_calls"]
    if not total:
        return f"0 calls ran in INT8: {NO_CALLS}"
    line = f"{counts['int8_calls']} of {total} calls ran in INT8"
    if counts["int8"]:
        line += f" on {' and '.join(counts['kernels'])} ({_by(counts['int8'], 'precision')})"
    line += f", {counts['declined_calls']} declined"
    return f"{line} ({_by(counts['declined'], 'reason')})." if counts["declined"] else f"{line}."


def spans(blocks: Iterable[int]) -> str:
    """Blocks as exact_blocks reads them: "0-2, 7"."""
    runs: list[list[int]] = []
    for block in sorted(blocks):
        if runs and runs[-1][1] == block - 1:
            runs[-1][1] = block
        else:
            runs.append([block, block])
    return ", ".join(str(first) if first == last else f"{first}-{last}" for first, last in runs)


def _by(rows: list[dict[str, Any]], label: str) -> str:
    calls: Counter[str] = Counter()
    for row in rows:
        calls[row[label].rstrip(".")] += row["calls"]
    return "; ".join(f"{name}: {count}" for name, count in calls.most_common())
