"""What INT8 Benchmark's figures mean for someone who has to choose settings."""

from collections.abc import Callable

import torch

from ..bench.doctor import tracker
from ..bench.results import Results, Row, Verdict
from ..bench.shapes import GROUPS, Shape
from ..kernel.runtime.speed_rule import WORTHWHILE

MODELS = {
    "sd15": "SD1.5",
    "sana": "Sana",
    "sdxl-1k": "SDXL's small layers",
    "sdxl-4k": "SDXL",
    "sd35": "SD3.5",
    "flux": "Flux",
    "flux-2k": "Flux at 2048 x 2048",
    "flux2": "Flux 2",
    "qwen-image": "Qwen-Image",
    "z-image": "Z-Image",
    "ltx": "LTX",
    "wan-cross": "Wan's prompt layers",
    "wan-480p": "Wan at 480p",
    "wan-720p": "Wan at 720p",
    "hunyuan-video": "HunyuanVideo",
    "smoke": "the small test shape",
}
BACKENDS = {
    "pytorch": "PyTorch attention",
    "comfy_kitchen_int8": "ComfyUI's own INT8 attention",
    "sage": "SageAttention",
    "flash": "FlashAttention",
    "xformers": "xFormers",
    "sub_quad": "sub-quadratic attention",
    "split": "split attention",
}
UNHARMED = "Workflows with INT8 Attention still run, and give the stock picture at the stock speed."
USE_SWITCH = 'Turn on "Use INT8 Attention in every workflow" in Settings'
USE_NODE = "Put INT8 Attention after the model loader"
MAKE_ROOM = "Close other programs that use the card, choose smaller shapes or allow more seconds, and run again."

IsTaken = Callable[[Shape], bool]  # whether INT8 Attention runs a shape in INT8 with its default settings


def send_report() -> str:
    return f'Press "Copy as Markdown" and send the report to {tracker()}.'


def cannot_run(device: torch.device, reason: str) -> Verdict:
    """`reason` is the kernel's own, which is in a user's words only once the device is an NVIDIA card."""
    needed = "It needs an NVIDIA card, RTX 20 or later."
    if torch.version.hip or device.type not in ("cuda", "cpu"):
        cause, step = "ComfyUI is not running on an NVIDIA card", needed
    elif device.type == "cuda":
        cause, step = (
            reason.rstrip("."),
            f"If this card is an RTX 20 or later, update its driver and torch. {send_report()}",
        )
    elif torch.version.cuda is None:
        cause = "this ComfyUI has a torch without NVIDIA support"
        step = f"{needed} If you have one, install the NVIDIA edition of ComfyUI."
    else:
        cause = "ComfyUI is running on the CPU"
        step = f"{needed} If you have one, update its driver and start ComfyUI without --cpu."
    return Verdict("cannot run", f"INT8 cannot run here: {cause}", [step, UNHARMED])


def judge(results: Results, asked: list[Shape], is_taken: IsTaken, faults: dict[str, str]) -> Verdict:
    """Every shape that was asked for is named. `faults` has why "sparsity" or "float32" did not pass its self-check."""
    rows = {row.shape: row for row in results.rows}
    gaps = [f"{_name(shape)}: {gap}." for shape in asked if (gap := _gap(rows.get(shape), results.baseline))]
    gaps += [f"The self-check of {name} did not pass: {reason.rstrip('.')}." for name, reason in faults.items()]
    if broken := [row.shape for row in results.rows if _statuses(row) & {"FAIL", "ERROR"}]:
        advice = [*gaps, f"Leave INT8 Attention out for now. {send_report()}"]
        return Verdict("failed", f"INT8 failed its check on this card, on {_names(broken)}", advice)

    verdict = _compare(results, is_taken)
    if "sparsity" not in faults:
        verdict.advice += _sparsity(rows, asked, is_taken)
    if not gaps:
        return verdict
    starved = [row.shape for row in results.rows if "OOM" in _statuses(row)]
    others = [shape for shape in asked if shape not in starved and _gap(rows.get(shape), results.baseline)]
    troubles = [f"INT8 ran out of memory on {_names(starved)}"] * bool(starved)
    troubles += [f"{_names(others)} could not be compared"] * bool(others)
    troubles += [f"{' and '.join(faults)} did not pass the self-check"] * bool(faults)
    remedies = [MAKE_ROOM] * bool(starved or others)
    remedies += [f"The node does without what fails its self-check. {send_report()}"] * bool(faults)
    title = f"Incomplete: {'; '.join(troubles)}"
    if verdict.outcome != "incomplete":
        title += f". Otherwise, {verdict.title}"
    return Verdict("incomplete", title, [*gaps, *remedies, *verdict.advice])


def _gap(row: Row | None, baseline: str) -> str:
    """What kept a shape from being compared in full, if anything did."""
    if row is None:
        return "not run, for lack of memory or time"
    needed = [cell for cell in row.cells if cell.kind == "ours" or cell.name == baseline]
    return "; ".join(f"{cell.name}: {cell.detail or 'not timed'}" for cell in needed if not cell.timing)


def _statuses(row: Row) -> set[str]:
    return {cell.status for cell in row.cells if cell.kind == "ours"}


def _sparsity(rows: dict[Shape, Row], asked: list[Shape], is_taken: IsTaken) -> list[str]:
    """Only if INT8 ran every video: sparsity needs more memory than it does."""
    videos = [shape for shape in asked if shape.name in GROUPS["video"] and shape.queries == shape.keys]
    if not videos or any(shape not in rows or _statuses(rows[shape]) != {"PASS"} for shape in videos):
        return []
    override = "" if all(map(is_taken, videos)) else " and min_tokens to 1"
    return [
        f'For video, set sparsity to "balanced"{override}. Random numbers cannot show what that gains: '
        "the int8_video_against_stock template does."
    ]


def _compare(results: Results, is_taken: IsTaken) -> Verdict:
    gains = [(row, gain) for row in results.rows if (gain := _gain(row, "int8-fast", results.baseline))]
    if not gains:
        return Verdict("incomplete", "Nothing could be compared", [])

    now = f"{BACKENDS.get(results.baseline, results.baseline)}, which you use now"
    faster = [(row, gain) for row, gain in gains if gain >= WORTHWHILE]
    slower = [(row, gain) for row, gain in gains if gain < WORTHWHILE]
    if not faster:
        advice = [f"Its speed is {_each(slower)}.", "Leave INT8 Attention out for these, unless you use sparsity."]
        return Verdict("no faster", f"INT8 works, but is no faster here than {now}", advice)

    low, high = (f"{pick(gain for _, gain in faster):.2f}x" for pick in (min, max))
    span = low if low == high else f"{low} to {high}"
    advice = [f"{_each(faster)}. A whole step gains less, since attention is only part of it."]
    taken = [(row, gain) for row, gain in slower if is_taken(row.shape)]
    advice.append(f'{USE_NODE if taken else USE_SWITCH}, and keep precision on "fast".')
    advice += _settings([row for row, _ in faster], results.baseline, is_taken)
    if taken:
        advice.append(f"Leave the node out where it gains nothing, or raise min_tokens: {_each(taken)}.")
    if left := [(row, gain) for row, gain in slower if not is_taken(row.shape)]:
        advice.append(f"The node leaves these calls alone by itself, since they gain nothing: {_each(left)}.")
    for row, _ in faster:
        peer = row.fastest_peer()
        if peer and (_gain(row, peer[0], "int8-fast") or 0) >= WORTHWHILE:
            advice.append(f"On {_name(row.shape)}, {BACKENDS.get(peer[0], peer[0])} is faster still.")
    return Verdict("faster", f"INT8 attention is {span} as fast as {now}{', on some models' * bool(slower)}", advice)


def _settings(rows: list[Row], baseline: str, is_taken: IsTaken) -> list[str]:
    advice = []
    if declined := [row.shape for row in rows if not is_taken(row.shape)]:
        advice.append(
            f"For {_names(declined)}, set min_tokens to 1 on INT8 Attention: by default these calls stay stock."
        )
    accurate = [(row, gain) for row in rows if (gain := _gain(row, "int8-accurate", baseline) or 0) >= WORTHWHILE]
    if accurate:
        advice.append(f'For a picture closer to stock, choose "accurate": {_each(accurate)}.')
    return advice


def _gain(row: Row, name: str, over: str) -> float | None:
    times = {cell.name: cell.timing.p50_ms for cell in row.cells if cell.timing}
    return times[over] / times[name] if name in times and over in times else None


def _name(shape: Shape) -> str:
    return MODELS.get(shape.name, shape.name)


def _names(shapes: list[Shape]) -> str:
    return ", ".join(map(_name, shapes))


def _each(gains: list[tuple[Row, float]]) -> str:
    return ", ".join(f"{gain:.2f}x on {_name(row.shape)}" for row, gain in gains)
