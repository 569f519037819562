"""Why a speed-up over a baseline is not what INT8 gains."""

from typing import Any

Figures = dict[str, Any]

SETTINGS = {"model": "model", "patched_weights": "LoRAs", "sampler": "sampler", "cfg": "cfg", "sigmas": "noise levels"}
# Below this, a difference between two runs is noise, and there is no gain to attribute.
NOTICEABLE = 1.03


def caveats(baseline: Figures, run: Figures) -> list[str]:
    """Clauses for the headline, after "but"."""
    if all(baseline[key] == run[key] for key in ("prompt_id", "sampler_node", "step_ms")):
        return ["the baseline is this very run"]
    found = []
    if not _int8_calls(run):
        found.append("no call ran in INT8")
    elif _int8_calls(baseline):
        found.append("the baseline ran in INT8 too")
    elif "reference" in run["routing"]["kernels"]:
        found.append("INT8 ran on the slow reference engine")
    if unlike := _differences(baseline, run):
        found.append(f"the runs differ in {_listed(unlike)}")
    if min(len(baseline["step_ms"]), len(run["step_ms"])) == 1:
        found.append("warm-up is included")
    if not found and _gained_elsewhere(baseline, run):
        found.append("most of that was gained outside attention")
    return found


def _int8_calls(run: Figures) -> int:
    return run["routing"]["int8_calls"] if run["routing"] else 0


def _differences(baseline: Figures, run: Figures) -> list[str]:
    unlike = [
        name for key, name in (("device", "device"), ("latent_shape", "latent size")) if baseline[key] != run[key]
    ]
    unlike += [
        name
        for key, name in SETTINGS.items()
        if baseline.get("settings", {}).get(key) != run.get("settings", {}).get(key)
    ]
    if not unlike and baseline["evaluations"] != run["evaluations"]:
        unlike.append("number of model evaluations")
    return unlike


def _gained_elsewhere(baseline: Figures, run: Figures) -> bool:
    """As when a step cache skips blocks in one run only, or the baseline waits for offloaded weights."""
    if not (baseline["attention"] and run["attention"]):
        return False
    before, after = (each["statistics"] for each in (baseline, run))
    saved_in_attention = baseline["attention"]["ms_per_step"] - run["attention"]["ms_per_step"]
    faster = before["median_ms"] > NOTICEABLE * after["median_ms"]
    return faster and 2 * saved_in_attention < before["mean_ms"] - after["mean_ms"]


def _listed(names: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))
