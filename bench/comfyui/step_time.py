"""A whole sampling run's time and memory with each backend, and the guard's and the timer's shares of it.

The models have few blocks. The guard's cost and the run's time both grow with their number, so its share holds.
"""

import statistics
from functools import partial
from typing import Any, NamedTuple

from ..meters import Stopwatch, peak_bytes
from .host import Host, timed, without_collection


class Plan(NamedTuple):
    blocks: int
    pairs: dict[int, int]  # by the steps of a run, how many pairs of runs measure the guard


PLANS = {"flux": Plan(blocks=12, pairs={20: 8, 4: 24}), "wan": Plan(blocks=3, pairs={20: 8, 4: 16})}
RUN_STEPS = 20
ROUNDS = 3
TIMER_STEPS = 6
TIMER_PAIRS = 12


def run(host: Host, name: str) -> None:
    plan = Plan(0, dict.fromkeys(PLANS[name].pairs, 2)) if host.tiny else PLANS[name]
    work = host.workload(name, plan.blocks)
    print(f"{name}, tiny" if host.tiny else f"{name}, {plan.blocks} blocks")
    models = contenders(host, work.model)
    memory = {label: peak_memory(host, work, model) for label, model in models.items()}
    times: dict[str, list[float]] = {label: [] for label in models}
    for _ in range(ROUNDS):
        for label, model in models.items():
            times[label].append(run_ms(host, work, model, RUN_STEPS))
    ms = {label: statistics.median(rounds) for label, rounds in times.items()}
    for label in models:
        print(f"  {label:10} {ms[label]:9.1f} ms for {RUN_STEPS} steps {ms['stock'] / ms[label]:6.3f}x{memory[label]}")
    unguarded = host.int8(work.model, max_error=0)
    for steps, pairs in plan.pairs.items():
        print(f"  guard, {steps} steps: {extra_time(host, work, models['fast'], unguarded, steps, pairs)}")
    if name == "flux":
        watched = host.patched("Int8StepTimer", work.model)
        print(f"  timer: {extra_time(host, work, watched, work.model, TIMER_STEPS, 2 if host.tiny else TIMER_PAIRS)}")


def contenders(host: Host, model: Any) -> dict[str, Any]:
    from comfy.ldm.modules import attention

    models = {"stock": model}
    for label, flag, function in (
        ("core INT8", "COMFY_KITCHEN_INT8_ATTENTION_IS_AVAILABLE", "attention_comfy_kitchen_int8"),
        ("Sage", "SAGE_ATTENTION_IS_AVAILABLE", "attention_sage"),
    ):
        if getattr(attention, flag, False):
            models[label] = model.clone()
            models[label].set_model_optimized_attention(getattr(attention, function))
    return models | {precision: host.int8(model, precision=precision) for precision in ("fast", "accurate")}


def peak_memory(host: Host, work: Any, model: Any) -> str:
    """Of a second run, since the first loads the weights, compiles and measures the speed rule."""
    sample = partial(work.sample, model, 2)
    sample()
    return f", peak {peak_bytes(sample) >> 20} MiB beside the weights" if host.device.type == "cuda" else ""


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
