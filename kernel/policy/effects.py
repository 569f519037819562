"""What sparsity, a schedule or a profile did in a run, and what to try where that was nothing."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

from .report import percent
from .route import SLOWER, Detour

NO_GAIN = 0.9  # the density from which choosing tiles costs about what it saves
NO_GAIN_ADVICE: dict[str | float, str] = {
    "balanced": 'Try "aggressive", or turn it off.',
    "aggressive": "Turn it off for this model.",
}
# Why calls ran dense, and what to try.
WHY_DENSE: dict[str, tuple[str, str]] = {
    Detour.SHORT: (
        "the calls are too short to gain from it",
        "It needs a longer or larger video, so turn it off here.",
    ),
    SLOWER: (SLOWER, "Turn it off here."),
    Detour.DENSE_ONLY: ("the calls have a mask or a form that only dense attention takes", "Turn it off here."),
    Detour.WARM_UP: ("the warm-up runs dense, at a higher precision", "A warm-up of 0 is faster."),
    Detour.LAST_STEPS: ("dense_last_steps covers those steps", "Lower it for more speed."),
    Detour.DENSE_BLOCK: ("dense_blocks lists those blocks", "List fewer for more speed."),
    Detour.PROFILE: ("the profile raises the precision", "Disconnect it, or calibrate with a larger error_budget."),
    Detour.OVER_BUDGET: ("the profile asks for 16 bits", "Disconnect it, or calibrate with a larger error_budget."),
    Detour.GUARD: ("the guard found too much error", "Try a lower tolerance, or turn sparsity off."),
    Detour.MEMORY: ("there was no memory for it", "Free some video memory."),
    Detour.GRAPH: ("a CUDA graph would repeat one draw at every step", "Use either the graph or sparsity."),
}


class Asked(NamedTuple):
    sparsity: str | float = 0.0
    scales: str | None = None  # "schedule" or "profile"


class Effect(NamedTuple):
    text: str
    warns: bool = True


def effects(asked: Asked, calls: dict[str, Any], findings: dict[str, Any]) -> list[Effect]:
    """From `Tally.calls` and `Tally.findings`."""
    found = []
    rows = calls["int8"] + calls["declined"]
    if short := sum(row["calls"] for row in rows if Detour.MEMORY in (row.get("detour"), row.get("reason"))):
        found.append(
            Effect(f"Memory ran out in {short} of the calls, which took a slower path. Free some video memory.")
        )
    if asked.sparsity and rows:
        found += _sparsity(asked.sparsity, calls, findings["density"])
    if asked.scales and rows:
        found += _scales(asked.scales, calls)
    return found


def _sparsity(name: str | float, calls: dict[str, Any], density: float | None) -> Iterator[Effect]:
    dense: Counter[str] = Counter()
    for row in calls["int8"] + calls["declined"]:
        if not row.get("sparse"):
            dense[row.get("detour") or row["reason"]] += row["share"]
    if density is None:
        reason = dense.most_common(1)[0][0]
        why, advice = WHY_DENSE.get(reason, (reason.rstrip("."), "Change that, or turn sparsity off."))
        if calls["share_is_known"]:
            yield Effect(f"Sparsity did nothing: {why}. {advice}")
        else:  # the calls that it is for may be among the others
            yield Effect(f"Sparsity did nothing in the calls that reached INT8 Attention: {why}.")
        return
    if density >= NO_GAIN:
        advice = NO_GAIN_ADVICE.get(name, "Raise the tolerance, or turn it off.")
        yield Effect(f"Sparsity gained nothing: it had to compute {density:.0%} of the tiles. {advice}")
    for reason in dense:
        # Every model has some short calls, such as those to the prompt.
        if reason in WHY_DENSE and (reason not in (Detour.SHORT, SLOWER) or dense[reason] > 0.5):
            why, advice = WHY_DENSE[reason]
            yield Effect(f"Sparsity did not act on {_part(dense[reason], calls)}: {why}. {advice}", warns=False)


def _scales(kind: str, calls: dict[str, Any]) -> Iterator[Effect]:
    def share(key: str, value: str) -> float:
        return sum(row["share"] for row in calls["int8"] + calls["declined"] if row.get(key) == value)

    applied, overridden = share("scale", "applied"), share("scale", "overridden")
    raised = share("detour", Detour.PROFILE) + share("reason", Detour.PROFILE) + share("reason", Detour.OVER_BUDGET)
    if overridden:
        text = f"The {kind}'s scales did nothing in {_part(overridden, calls)}: sparse calls take none."
        yield Effect(f"{text} Turn sparsity off to use them.", warns=overridden > applied)
    if raised:
        yield Effect(f"The profile raised the precision of {_part(raised, calls)}.", warns=False)
    if applied:
        yield Effect(f"The {kind}'s scales applied to {_part(applied, calls)}.", warns=False)
    if not (applied or overridden or raised):
        why = "wherever INT8 ran, its scale was 1" + " and it asked for no more precision" * (kind == "profile")
        yield Effect(
            f"The {kind} changed nothing: {why if calls['int8'] else 'no call ran in INT8'}. You can remove it."
        )


def _part(share: float, calls: dict[str, Any]) -> str:
    return f"{percent(round(share, 9))} of the work" + " that reached INT8 Attention" * (not calls["share_is_known"])
