"""Step times with each backend, and the guard's and the timer's cost as shares of a whole sampling run.

The models have few blocks. The guard's cost and the run's time both grow with their number, so its share holds.
"""

import statistics
from typing import Any, NamedTuple

from ..meters import Stopwatch
from .host import Host, timed, without_collection


class Plan(NamedTuple):
    blocks: int
    pairs: dict[int, int]  # by the steps of a run, how many pairs of runs measure the guard


PLANS = {"flux": Plan(blocks=12, pairs={20: 8, 4: 24}), "wan": Plan(blocks=3, pairs={20: 8, 4: 16})}
TIMED_STEPS = 6
ROUNDS = 3
TIMER_PAIRS = 12


def run(host: Host, name: str) -> None:
    plan = Plan(0, dict.fromkeys(PLANS[name].pairs, 2)) if host.tiny else PLANS[name]
    work = host.workload(name, plan.blocks)
    print(f"{name}, tiny" if host.tiny else f"{name}, {plan.blocks} blocks")
    models = contenders(host, work.model)
    times: dict[str, list[float]] = {label: [] for label in models}
    for _ in range(1 + ROUNDS):
        for label, model in models.items():
            times[label].append(run_ms(host, work, model, TIMED_STEPS) / TIMED_STEPS)
    step_ms = {label: statistics.median(rounds[1:]) for label, rounds in times.items()}
    for label, ms in step_ms.items():
        print(f"  {label:10} {ms:9.3f} ms a step {step_ms['stock'] / ms:6.3f}x")
    for steps, pairs in plan.pairs.items():
        print(f"  guard, {steps} steps: {extra_time(host, work, host.int8(work.model), models['fast'], steps, pairs)}")
    if name == "flux":
        watched = host.patched("Int8StepTimer", work.model)
        print(f"  timer: {extra_time(host, work, watched, work.model, TIMED_STEPS, 2 if host.tiny else TIMER_PAIRS)}")


def contenders(host: Host, model: Any) -> dict[str, Any]:
    """Ours have no guard here: so short a run would overstate its cost."""
    from comfy.ldm.modules import attention

    models = {"stock": model}
    if getattr(attention, "COMFY_KITCHEN_INT8_ATTENTION_IS_AVAILABLE", False):
        models["core INT8"] = model.clone()
        models["core INT8"].set_model_optimized_attention(attention.attention_comfy_kitchen_int8)
    return models | {
        precision: host.int8(model, precision=precision, max_error=0) for precision in ("fast", "accurate")
    }


def run_ms(host: Host, work: Any, model: Any, steps: int) -> float:
    watch = Stopwatch(host.device)
    with without_collection():
        work.sample(timed(model, watch), steps)
    return watch.total_ms()


def extra_time(host: Host, work: Any, model: Any, baseline: Any, steps: int, pairs: int) -> str:
    """From pairs of runs in alternating order, since the card's clock drifts by more than is measured."""
    work.sample(model, 1)
    shares = []
    for pair in range(pairs):
        ms = {each: run_ms(host, work, each, steps) for each in ((model, baseline) if pair % 2 else (baseline, model))}
        shares.append(1 - ms[baseline] / ms[model])
    error = statistics.stdev(shares) / pairs**0.5
    return f"{statistics.mean(shares):+.2%} of the run, standard error {error:.2%}, over {pairs} pairs of runs"
