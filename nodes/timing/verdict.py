"""What a run and its baseline mean: how much faster, whose doing, how visible, and what to set next."""

from dataclasses import dataclass

from ...kernel.policy.effects import NO_GAIN
from ...kernel.runtime.speed_rule import is_long_enough_for_sparsity
from ..comparison.visibility import Visibility
from .caveats import NOTICEABLE, Caveat, Figures, same_picture_expected, speedup, speedup_from_attention
from .statistics import duration

# Sparsity's tolerance and a start_percent make some steps faster than others, and then the median misleads.
UNEVEN = 1.05
SMALL_SHARE = 0.15  # of a step. Attention twice as fast would then gain 8% at most.
NO_COMPARE = "Not measured. Connect INT8 Compare's difference output to this node."


@dataclass
class Verdict:
    speed: str
    cause: str
    picture: str
    advice: str
    credited: bool  # the run was faster, and INT8 is known to be why
    idle_sparsity: bool  # it was asked for, and skipped nothing worth skipping

    def lines(self) -> list[list[str]]:
        return [["Cause", self.cause], ["Picture", self.picture], ["Next", self.advice]]


def judge(baseline: Figures, run: Figures, caveats: list[Caveat], seen: Visibility | None) -> Verdict:
    faster, own = speedup(baseline, run) >= NOTICEABLE, speedup_from_attention(baseline, run)
    picture = NO_COMPARE if seen is None else seen.sentence
    comparable = same_picture_expected(baseline, run)
    if seen not in (None, Visibility.IDENTICAL) and not comparable:
        picture += " More than attention differs between the runs, so this is not INT8's doing alone."

    if caveats:
        cause = f"This is not what INT8 gains: {', and '.join(caveat.clause for caveat in caveats)}."
        advice = caveats[0].remedy
    elif own is None:
        cause = "Not known. The timers did not see all attention, so another node's effect cannot be ruled out."
        advice = 'Set attention to "share" on both timers, and bypass any compile node.'
        if "off" not in (baseline["attention_mode"], run["attention_mode"]):
            advice = "Bypass any compile node or attention patch, and see that only INT8 Attention differs."
    else:
        before, after = (duration(each["attention"]["ms_per_step"]) for each in (baseline, run))
        cause = f"Both runs made the same calls, and attention went from {before} to {after} a step."
        if not faster:
            advice = _without_gain(baseline, run)
        else:
            whole = speedup(baseline, run) < NOTICEABLE * own
            cause = f"INT8. {cause}" if whole else f"INT8 for {own:.2f}x, and the rest lies outside attention. {cause}"
            advice = _with_gain(run, seen) if comparable else "Give both samplers one seed, to judge the picture."
    idle, credited = _idle_sparsity(run), faster and own is not None and not caveats
    return Verdict(_speed(baseline, run), cause + idle, picture, advice, credited, bool(idle))


def _speed(baseline: Figures, run: Figures) -> str:
    mean, median = speedup(baseline, run), speedup(baseline, run, "median_ms")
    before, after = (duration(each["statistics"]["mean_ms"]) for each in (baseline, run))
    uneven = f" ({_pace(median).lower()} at the median step)" if max(mean / median, median / mean) > UNEVEN else ""
    return f"{_pace(mean)}: {after} a step, against {before}{uneven}"


def _pace(ratio: float) -> str:
    if ratio >= NOTICEABLE:
        return f"{ratio:.2f}x as fast"
    return "No faster" if ratio * NOTICEABLE > 1 else f"{1 / ratio:.2f}x as slow"


def _idle_sparsity(run: Figures) -> str:
    """Why sparsity gained nothing, if it was asked for."""
    if not (run["routing"] and run["int8_settings"] and run["int8_settings"]["sparsity"] != "off"):
        return ""
    if not _ran_sparse(run):
        return " Sparsity is on, but no call ran sparse: the INT8 Attention node says why."
    density = run["routing"]["density"]
    return f" Sparsity gained nothing: it had to compute {density:.0%} of the tiles." * (density >= NO_GAIN)


def _without_gain(baseline: Figures, run: Figures) -> str:
    if (share := baseline["attention"]["share"]) < SMALL_SHARE:
        return f"Attention is only {share:.0%} of a step, so little can be gained. Bypass INT8 Attention at this size."
    if not run["routing"].get("share_is_known", True):
        return "Some attention was out of INT8's reach. Read why on the INT8 Attention node."
    if (share := run["routing"]["int8_share"]) < 0.5:
        return f"INT8 did only {share:.0%} of attention's work. Read why on the INT8 Attention node."
    if run["int8_settings"]["precision"] == "accurate":
        return 'Try precision "fast".'
    if _could_be_sparse(run):
        return 'Try sparsity "balanced".'
    return "Bypass INT8 Attention here. INT8 Benchmark shows at which sizes it pays on this card."


def _with_gain(run: Figures, seen: Visibility | None) -> str:
    chosen, sparse = run["int8_settings"], _ran_sparse(run)
    if seen is None or seen is Visibility.LATENTS:
        return "Compare the decoded pictures, and keep these settings if you like this one as well."
    if seen in (Visibility.DETAILS, Visibility.PLAIN):
        if sparse:
            closer = {"aggressive": 'set sparsity to "balanced"', "balanced": 'set sparsity to "off"'}
            change = closer.get(chosen["sparsity"], "lower sparse_tolerance")
        else:
            change = 'set precision to "accurate"' if chosen["precision"] == "fast" else "raise start_percent by 0.2"
        return f"Look at both. If this one is as good, keep these settings. To come closer to stock, {change}."
    if chosen["precision"] == "accurate":
        return 'Keep these settings, or try precision "fast" for more speed.'
    if _could_be_sparse(run) or (sparse and chosen["sparsity"] == "balanced"):
        return f'Keep these settings, or try sparsity "{"aggressive" if sparse else "balanced"}" for more speed.'
    return "Keep these settings."


def _ran_sparse(run: Figures) -> bool:
    return any(row["sparse"] for row in run["routing"]["int8"])


def _could_be_sparse(run: Figures) -> bool:
    """Whether sparsity is off on a video that is long enough for it."""
    shape = run["latent_shape"]
    is_image = len(shape) == 4 or (len(shape) == 5 and shape[2] == 1)
    long = any(row["shape"] and is_long_enough_for_sparsity(*row["shape"][:4]) for row in run["routing"]["int8"])
    return run["int8_settings"]["sparsity"] == "off" and long and not is_image
