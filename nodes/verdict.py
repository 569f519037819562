"""What INT8 Benchmark's figures mean for someone who has to choose settings."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from ..bench.results import Results, Row
from ..bench.shapes import GROUPS, Shape

# A smaller gain in attention alone is lost in a whole step.
WORTHWHILE = 1.05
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
TRY_SPARSITY = (
    'For video, also set sparsity to "balanced". Random numbers cannot show what that gains: '
    "the int8_video_against_stock template does."
)
SEND_REPORT = 'Press "Copy as Markdown" and send the report to the project\'s issue tracker.'


@dataclass
class Verdict:
    title: str
    advice: list[str]
    helps: bool = False


def cannot_run(device: torch.device, reason: str) -> Verdict:
    """`reason` is the kernel's own, which is in a user's words only once the device is an NVIDIA card."""
    needed = "It needs an NVIDIA card, RTX 20 or later."
    if torch.version.hip or device.type not in ("cuda", "cpu"):
        cause, step = "ComfyUI is not running on an NVIDIA card", needed
    elif device.type == "cuda":
        cause, step = (
            reason.rstrip("."),
            f"If this card is an RTX 20 or later, update its driver and torch. {SEND_REPORT}",
        )
    elif torch.version.cuda is None:
        cause = "this ComfyUI has a torch without NVIDIA support"
        step = f"{needed} If you have one, install the NVIDIA edition of ComfyUI."
    else:
        cause = "ComfyUI is running on the CPU"
        step = f"{needed} If you have one, update its driver and start ComfyUI without --cpu."
    return Verdict(f"INT8 cannot run here: {cause}", [step, UNHARMED])


def judge(results: Results, is_taken: Callable[[Shape], bool], faults: dict[str, str]) -> Verdict:
    """`is_taken` says whether INT8 Attention runs a shape in INT8 with its default settings.

    `faults` has the reason for each of "sparsity" and "float32" that failed its self-check.
    """
    ours = [cell for row in results.rows for cell in row.cells if cell.kind == "ours"]
    if failed := next((cell for cell in ours if cell.status in ("FAIL", "ERROR")), None):
        advice = [f"{failed.name}: {failed.detail}", f"Leave INT8 Attention out for now. {SEND_REPORT}"]
        return Verdict("INT8 failed its check on this card", advice)
    verdict = _compare(results, is_taken)
    if "sparsity" not in faults and any(row.shape.name in GROUPS["video"] for row in results.rows):
        verdict.advice.append(TRY_SPARSITY)
    if faults:
        verdict.advice.append(f"The node does without {' and '.join(faults)}, which failed a self-check. {SEND_REPORT}")
    return verdict


def _compare(results: Results, is_taken: Callable[[Shape], bool]) -> Verdict:
    gains = [(row, gain) for row in results.rows if (gain := _gain(row, "int8-fast", results.baseline))]
    if not gains:
        advice = ["Close other programs that use the card, or choose smaller shapes, and run again."]
        return Verdict("Nothing could be compared: the notes below say why", advice)

    now = f"{BACKENDS.get(results.baseline, results.baseline)}, which you use now"
    faster = [(row, gain) for row, gain in gains if gain >= WORTHWHILE]
    slower = [(row, gain) for row, gain in gains if gain < WORTHWHILE]
    if not faster:
        advice = [f"Its speed is {_each(slower)}.", "Leave INT8 Attention out for these, unless you use sparsity."]
        return Verdict(f"INT8 works, but is no faster here than {now}", advice)

    low, high = (f"{pick(gain for _, gain in faster):.2f}x" for pick in (min, max))
    span = low if low == high else f"{low} to {high}"
    advice = [f"{_each(faster)}. A whole step gains less, since attention is only part of it."]
    advice += _settings([row for row, _ in faster], results.baseline, is_taken)
    if taken := [(row, gain) for row, gain in slower if is_taken(row.shape)]:
        advice.append(f"Leave the node out where it gains nothing, or raise min_tokens: {_each(taken)}.")
    if left := [(row, gain) for row, gain in slower if not is_taken(row.shape)]:
        advice.append(f"The node leaves these calls alone by itself, since they gain nothing: {_each(left)}.")
    for row, _ in faster:
        peer = row.fastest_peer()
        if peer and (_gain(row, peer[0], "int8-fast") or 0) >= WORTHWHILE:
            advice.append(f"On {_name(row)}, {BACKENDS.get(peer[0], peer[0])} is faster still.")
    return Verdict(f"INT8 attention is {span} as fast as {now}{', on some models' * bool(slower)}", advice, helps=True)


def _settings(rows: list[Row], baseline: str, is_taken: Callable[[Shape], bool]) -> list[str]:
    advice = ['Put INT8 Attention after the model loader, and keep precision on "fast".']
    if declined := [_name(row) for row in rows if not is_taken(row.shape)]:
        advice.append(
            f"For {', '.join(declined)}, set min_tokens to 1: by default the node would not take these calls."
        )
    accurate = [(row, gain) for row in rows if (gain := _gain(row, "int8-accurate", baseline) or 0) >= WORTHWHILE]
    if accurate:
        advice.append(f'For a picture closer to stock, choose "accurate": {_each(accurate)}.')
    return advice


def _gain(row: Row, name: str, over: str) -> float | None:
    times = {cell.name: cell.timing.p50_ms for cell in row.cells if cell.timing}
    return times[over] / times[name] if name in times and over in times else None


def _name(row: Row) -> str:
    return MODELS.get(row.shape.name, row.shape.name)


def _each(gains: list[tuple[Row, float]]) -> str:
    return ", ".join(f"{gain:.2f}x on {_name(row)}" for row, gain in gains)
