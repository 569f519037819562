"""What the log and the node say about sampler runs."""

import logging
import re
from dataclasses import dataclass, field
from typing import Any

from ...kernel.policy import Tally
from ...kernel.policy.block_list import runs
from ...kernel.policy.effects import Asked, effects
from ...kernel.policy.report import count_line, measured_line, move_lines
from ...kernel.policy.tally import UNSEEN
from .hook import TAKEN

NO_CALLS = "0 calls ran in INT8: no attention call reached the node, which finds no blocks in this model."
NO_BLOCK_RAN = "No block of the model ran: the sampler had no steps, or another node skipped or replaced the blocks."
COUNTS = ("int8_share", "int8_calls", "declined_calls")

logger = logging.getLogger(__name__)


@dataclass
class Run:
    """One sampler run."""

    sampler: str | None
    steps: int
    window: list[int] | None
    exact_blocks: dict[int, str]  # with their module names
    warnings: list[str]
    tally: Tally = field(default_factory=Tally)
    asked: Asked = field(default_factory=Asked)
    has_blocks: bool = True
    obstacle: str | None = None  # why the node stood aside
    replaced_backends: set[str] = field(default_factory=set)
    finite: bool = True

    def log(self) -> None:
        summary = summarize([self])
        line = " ".join(filter(None, [summary["text"], measured_line(summary), *summary["notes"]]))
        logger.log(logging.WARNING if summary["level"] == "warning" else logging.INFO, "INT8 Attention: %s", line)


def summarize(finished: list[Run]) -> dict[str, Any]:
    """The panel's data, for any number of runs together."""
    tally = _total(finished)
    calls, findings = tally.calls(), tally.findings()
    blocks = {number: name for run in finished for number, name in run.exact_blocks.items()}
    warnings = list(dict.fromkeys(warning for run in finished for warning in _warnings(run)))
    could_run = calls["int8_calls"] or not tally.unavailable
    if not could_run:
        warnings.append("INT8 cannot run here, so the picture is the stock one.")
    if unseen := [row for row in calls["declined"] if row["reason"] == UNSEEN]:
        modules = ", ".join(f"{row['backend']} ({row['calls']})" for row in unseen)
        warnings.append(
            f"These modules ran without an attention call reaching the node, so INT8's share is not known: {modules}. "
            "Remove the node that computes or skips their attention, such as a Sage or sparse patch. If there is none, "
            "start ComfyUI without a Sage, Flash or xformers backend."
        )
    done = effects(finished[0].asked, calls, findings) if finished and could_run else []
    warnings += [effect.text for effect in done if effect.warns]
    notes = [
        *warnings,
        *(effect.text for effect in done if not effect.warns),
        *move_lines(findings),
        *dict.fromkeys(note for run in finished for note in _notes(run)),
    ]
    if patches := sorted({row["backend"] for row in calls["declined"] if row["reason"] == TAKEN}):
        notes.append(f"Another node computes some attention itself, and keeps those calls: {', '.join(patches)}.")
    level = "ok" if calls["int8_calls"] and not warnings else "warning"
    if calls["int8_calls"] or calls["declined_calls"]:
        text = count_line(calls)
    elif all(run.obstacle for run in finished):
        text = "0 calls ran in INT8."
    elif all(run.has_blocks for run in finished):
        text, level = NO_BLOCK_RAN, "warning" if warnings else "idle"
    else:
        text = NO_CALLS
    return {
        **calls,
        **findings,
        "level": level,
        "text": text,
        "notes": notes,
        "warnings": len(warnings),
        "unavailable": tally.unavailable,
        "blocks": [{"number": number, "name": name} for number, name in sorted(blocks.items())],
        "samplers": [_sampler(node, finished) for node in dict.fromkeys(run.sampler for run in finished)],
    }


def _total(finished: list[Run]) -> Tally:
    total = Tally()
    for run in finished:
        total.add(run.tally)
    return total


def _sampler(node: str | None, finished: list[Run]) -> dict[str, Any]:
    own = [run for run in finished if run.sampler == node]
    calls = _total(own).calls()
    counts = {name: calls[name] for name in COUNTS}
    return {"node": node, "runs": len(own), **counts, "steps": own[-1].steps, "window": own[-1].window}


def _warnings(run: Run) -> list[str]:
    warnings = list(run.warnings)
    if run.obstacle:
        warnings.append(f"The node stood aside, so the picture is the stock one: {run.obstacle}")
    if not run.finite:
        known = "No call ran in INT8."
        if run.tally.calls()["int8_calls"]:
            known = "The cause is not known. Bypass this node to see whether stock attention does the same."
        warnings.append(f"The sampled latent holds NaN or infinity. {known}")
    if sparse := sorted(filter(_is_sparse, run.replaced_backends)):
        warnings.append(
            f"The node replaced the checkpoint's own sparse attention, which may be faster: {', '.join(sparse)}."
        )
    return warnings


def _notes(run: Run) -> list[str]:
    notes = []
    if dense := sorted(name for name in run.replaced_backends if not _is_sparse(name)):
        notes.append(f"The node replaced the checkpoint's own attention: {', '.join(dense)}.")
    if run.window is not None:
        steps = " to ".join(f"step {step}" for step in dict.fromkeys(run.window))
        lies = f"{steps} of {run.steps}" if steps else f"none of a sampler's {run.steps} steps"
        notes.append(f"start_percent and end_percent allow INT8 in {lies}.")
    if names := run.exact_blocks:
        named = (" to ".join(f"{end} ({names[end]})" for end in dict.fromkeys(ends)) for ends in runs(names))
        notes.append(f"Exact blocks: {', '.join(named)}.")
    return notes


def _is_sparse(backend: str) -> bool:
    return bool(re.search(r"sparse|(^|_)sol($|_)", backend))
