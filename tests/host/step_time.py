"""Step times in real ComfyUI for Flux and Wan at real width and token count, with few blocks and random weights.

Run `python tests/host/step_time.py` on a GPU. `--tiny` tries the script itself on tiny models, on any machine.
"""

import argparse
import contextlib
import gc
import itertools
import statistics
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import torch

if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).resolve().parents[1])

from host import comfyui, models

DEPTHS = {"flux": 57, "wan": 30}


class Stopwatch:
    """Moments on the GPU's own timeline, or on the clock without one."""

    def __init__(self):
        self.marks = []

    def mark(self, *_):
        if torch.cuda.is_available():
            self.marks.append(torch.cuda.Event(enable_timing=True))
            self.marks[-1].record()
        else:
            self.marks.append(time.perf_counter())

    def intervals(self):
        if torch.cuda.is_available():
            torch.cuda.synchronize()
            return [start.elapsed_time(end) for start, end in itertools.pairwise(self.marks)]
        return [1000 * (end - start) for start, end in itertools.pairwise(self.marks)]

    def around(self, function):
        def timed(*args, **kwargs):
            self.mark()
            result = function(*args, **kwargs)
            self.mark()
            return result

        return timed

    def inside(self):
        return sum(self.intervals()[::2])


def step_times(work, model, steps):
    """Milliseconds of each step after the first."""
    watch = Stopwatch()
    with mock.patch("latent_preview.prepare_callback", return_value=watch.mark):
        work.sample(model, steps=steps)
    return watch.intervals()


def contenders(host, work, engine):
    from comfy.ldm.modules import attention

    def ours(**widgets):
        return host.run("Int8Attention", model=work.model, engine=engine, **widgets)[0]

    rows = {"stock": work.model}
    if getattr(attention, "COMFY_KITCHEN_INT8_ATTENTION_IS_AVAILABLE", False):
        rows["core INT8"] = work.model.clone()
        rows["core INT8"].set_model_optimized_attention(attention.attention_comfy_kitchen_int8)
    else:
        print("  core INT8 is not available here")
    return rows | {"fast": ours(), "accurate": ours(precision="accurate")}


def compare(host, work, rows, steps, rounds):
    times, notes = {name: [] for name in rows}, {}
    for name, model in rows.items():
        host.events.clear()
        work.sample(model, steps=1)
        if name in ("fast", "accurate"):
            notes[name] = f"per step, {host.last_event('summary')['text']}"
    for _ in range(rounds):
        for name, model in rows.items():
            times[name] += step_times(work, model, steps)
    medians = {name: statistics.median(values) for name, values in times.items()}
    for name, median in medians.items():
        print(f"  {name:16} {median:9.3f} ms {medians['stock'] / median:6.3f}x  {notes.get(name, '')}")


def timer_cost(host, work, pairs):
    """Pairs of short runs in alternating order, since the card's clock drifts by more than the timer costs."""
    timed, shares = host.run("Int8StepTimer", model=work.model)[0], []
    work.sample(timed, steps=2)
    for pair in range(pairs):
        order = (timed, work.model) if pair % 2 else (work.model, timed)
        step = {model: statistics.median(step_times(work, model, 4)) for model in order}
        shares.append(step[timed] / step[work.model] - 1)
    error = statistics.stdev(shares) / pairs**0.5
    print(f"  timer, {pairs} pairs of runs: {statistics.mean(shares):+.2%} of a step, standard error {error:.2%}")


@contextlib.contextmanager
def between_steps(work):
    """Times each gap from the end of a model call to the second block of the next: the first can wait for the host."""
    watch, network = Stopwatch(), work.model.model.diffusion_model
    blocks = network.double_blocks if hasattr(network, "double_blocks") else network.blocks
    with (
        network.register_forward_hook(watch.mark),
        blocks[1].register_forward_pre_hook(lambda *_: watch.mark() if len(watch.marks) % 2 else None),
    ):
        yield watch


def guard_cost(host, work, engine, rounds):
    """Times the guard's work and the INT8 calls where they happen, which a difference of two runs is too noisy for."""
    router, engines = host.module("nodes.routing.router"), host.module("nodes.routing.engine").Engine
    guarded = host.run("Int8Attention", model=work.model, engine=engine)[0]
    work.sample(guarded, steps=1)
    probe, settle = router.RoutedEvaluation._probe, router.Guard.settle
    probed_steps, gaps, times = set(), [], []

    def timed_probe(*args):
        probed_steps.add((len(watch.marks) + 1) // 2)
        probing.around(probe)(*args)

    for _ in range(rounds):
        gc.collect()  # as ComfyUI does between prompts; a full collection within a round takes 0.3 s
        attention, probing, settling = Stopwatch(), Stopwatch(), Stopwatch()
        with (
            between_steps(work) as watch,
            mock.patch.object(engines, "run", attention.around(engines.run)),
            mock.patch.object(router.RoutedEvaluation, "_probe", timed_probe),
            mock.patch.object(router.Guard, "settle", settling.around(settle)),
        ):
            work.sample(guarded, steps=20)
        times.append((attention.inside(), probing.inside(), settling.inside()))
        gaps.append(watch.intervals()[::2])
    summary = host.last_event("summary")
    assert summary["repeats"] == 0, "a redone step would be taken for the next one"
    total, gpu_work, late_reads = map(statistics.median, zip(*times, strict=True))
    by_step = [statistics.median(gap) for gap in zip(*gaps, strict=True)]
    usual = statistics.median(gap for step, gap in enumerate(by_step) if not {step, step + 1} & probed_steps)
    # A wait lengthens its gap by what the GPU then idles.
    idle = [by_step[step] - usual for step in sorted(probed_steps)]
    cost = gpu_work + late_reads + max(sum(idle), 0)
    print(
        f"  guard, 20 steps, {summary['probes']} probes: of {total:.1f} ms in {summary['int8_calls']} INT8 calls, "
        f"{gpu_work / total:.2%} in GPU work, {cost / total:.2%} with the idle time of {len(idle)} waits"
    )
    print("  idle ms by wait:", " ".join(f"{wait:+.2f}" for wait in idle))
    print("  GPU work by round:", " ".join(f"{probes / calls:.2%}" for calls, probes, _ in times))


def deepen(work, depth):
    """Repeats the last block up to the real depth, over which the guard's and the timer's fixed costs are spread."""
    network = work.model.model.diffusion_model
    lists = [network.double_blocks, network.single_blocks] if hasattr(network, "double_blocks") else [network.blocks]
    lists[-1].extend([lists[-1][-1]] * (depth - sum(map(len, lists))))


def main(host, tiny=False, names=("flux", "wan")):
    engine = "reference" if tiny else "auto"
    print(torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU", "torch", torch.__version__)
    for name in names:
        blocks, steps, rounds = {"flux": (6, 10, 2), "wan": (2, 5, 2)}[name]
        work = models.tiny(name) if tiny else models.real_width(name, blocks)
        print(f"{name}, {'tiny' if tiny else f'{blocks} blocks'}: median step")
        compare(host, work, contenders(host, work, engine), *((2, 1) if tiny else (steps, rounds)))
        deepen(work, 5 if tiny else DEPTHS[name])
        print(f"{name}, at full depth")
        if name == "flux":
            timer_cost(host, work, 2 if tiny else 24)
        guard_cost(host, work, engine, 1 if tiny else {"flux": 10, "wan": 2}[name])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true")
    parser.add_argument("--model", choices=("flux", "wan"), help="only this one")
    parser.add_argument(
        "--no-flash", action="store_true", help="probe with the memory-efficient backend, as on Windows"
    )
    options = parser.parse_args()
    if comfyui.find() is None or not (options.tiny or torch.cuda.is_available()):
        parser.error("needs ComfyUI (set COMFYUI_PATH), and a GPU or --tiny")
    with tempfile.TemporaryDirectory() as base:
        loaded = comfyui.load(base)
        import comfy.utils

        comfy.utils.set_progress_bar_enabled(False)
        if options.no_flash:
            torch.backends.cuda.enable_flash_sdp(False)
            torch.backends.cuda.enable_cudnn_sdp(False)
        main(loaded, options.tiny, [options.model] if options.model else ("flux", "wan"))
