"""Why a speed-up over a baseline is not what INT8 gains, and how to measure one that is."""

from typing import Any, NamedTuple

Figures = dict[str, Any]

SETTINGS = {"model": "model", "patched_weights": "LoRAs", "sampler": "sampler", "cfg": "cfg", "sigmas": "noise levels"}
# Below this, a difference between two runs is noise, and there is no gain to attribute.
NOTICEABLE = 1.03
SAME_NODES = "Give both sides the same prompts and nodes, but for INT8 Attention, and turn step caches off."


class Caveat(NamedTuple):
    clause: str
    remedy: str


def caveats(baseline: Figures, run: Figures) -> list[Caveat]:
    if all(baseline[key] == run[key] for key in ("prompt_id", "sampler_node", "step_ms")):
        return [Caveat("the baseline is this very run", "Connect baseline_latent to a sampler without INT8 Attention.")]
    found = [_on_int8(baseline, run), _on_settings(baseline, run) or _on_work(baseline, run)]
    if min(len(baseline["step_ms"]), len(run["step_ms"])) == 1:
        found.append(Caveat("warm-up is included", "Sample at least 3 steps."))
    return list(filter(None, found if any(found) else [_on_time(baseline, run)]))


def speedup(baseline: Figures, run: Figures, step: str = "mean_ms") -> float:
    return baseline["statistics"][step] / run["statistics"][step]


def saved_in_attention(baseline: Figures, run: Figures) -> float | None:
    """In ms for each step. None unless the timers saw attention in both runs, and all that INT8 Attention saw."""
    routed = run["routing"]["int8_calls"] + run["routing"]["declined_calls"] if run["routing"] else 0
    if not (baseline["attention"] and run["attention"]) or run["attention_calls"] < routed:
        return None
    return baseline["attention"]["ms_per_step"] - run["attention"]["ms_per_step"]


def _on_int8(baseline: Figures, run: Figures) -> Caveat | None:
    if not run["int8_settings"]:
        return Caveat("no call ran in INT8", "Put INT8 Attention on the model of the sampler that makes this latent.")
    if not (run["routing"] and run["routing"]["int8_calls"]):
        return Caveat("no call ran in INT8", "Read why on the INT8 Attention node.")
    if baseline["routing"] and baseline["routing"]["int8_calls"]:
        return Caveat("the baseline ran in INT8 too", "Take INT8 Attention off the baseline to compare with stock.")
    if "reference" in run["routing"]["kernels"]:
        return Caveat("INT8 ran on the slow reference engine", 'Set engine to "auto" on INT8 Attention.')
    return None


def _on_settings(baseline: Figures, run: Figures) -> Caveat | None:
    unlike = [
        name for key, name in (("device", "device"), ("latent_shape", "latent size")) if baseline[key] != run[key]
    ]
    unlike += [name for key, name in SETTINGS.items() if baseline["settings"][key] != run["settings"][key]]
    if not unlike:
        return None
    listed = " and ".join(filter(None, [", ".join(unlike[:-1]), unlike[-1]]))
    return Caveat(f"the runs differ in {listed}", f"Give both sides the same {listed}.")


def _on_work(baseline: Figures, run: Figures) -> Caveat | None:
    """As when one side has a step cache, skips blocks or merges tokens."""
    counted = {"evaluations": "model evaluations", "model_calls": "model calls"}
    seen = baseline["attention_calls"] and run["attention_calls"]
    for key, name in (counted | {"attention_calls": "attention calls"} if seen else counted).items():
        if baseline[key] != run[key]:
            return Caveat(f"the baseline made {baseline[key]:,} {name} and this run {run[key]:,}", SAME_NODES)
    if seen and baseline["attention_values"] != run["attention_values"]:
        return Caveat("the runs' attention calls differ in size", SAME_NODES)
    return None


def speedup_from_attention(baseline: Figures, run: Figures) -> float | None:
    """Of a step, had the rest of it taken as long as in the baseline."""
    saved, step = saved_in_attention(baseline, run), baseline["statistics"]["mean_ms"]
    return None if saved is None else step / (step - saved)


def _on_time(baseline: Figures, run: Figures) -> Caveat | None:
    """As when one side waits for offloaded weights, or has another attention backend."""
    saved, again = saved_in_attention(baseline, run), f"Run again on an idle card. {SAME_NODES}"
    if saved is None:
        return None
    if speedup(baseline, run) < NOTICEABLE:
        lost = (speedup_from_attention(baseline, run) or 1) > NOTICEABLE * max(speedup(baseline, run), 1)
        return Caveat("attention got faster, but that time was lost outside it", again) if lost else None
    if 2 * saved < baseline["statistics"]["mean_ms"] - run["statistics"]["mean_ms"]:
        return Caveat("most of the gain was made outside attention", again)
    if saved > 2 * (share := run["routing"]["int8_share"]) * baseline["attention"]["ms_per_step"]:
        return Caveat(f"INT8 did only {share:.0%} of attention's work, too little for this gain", SAME_NODES)
    return None


def same_picture_expected(baseline: Figures, run: Figures) -> bool:
    """Whether, as far as the timers saw, only attention can have changed the picture."""
    return baseline["seed"] == run["seed"] and not (_on_settings(baseline, run) or _on_work(baseline, run))
