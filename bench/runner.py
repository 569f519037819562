"""The benchmark's core: every kernel on every shape, within a time budget."""

import math
import random
import time
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass

import torch

from .contenders import Contender, Variant, describe
from .problem import DTYPES, Problem
from .results import FirstCall, Results, Row
from .shapes import Shape
from .trial import Trial, require_device

DEFAULT_ROUNDS = 20
MIN_ROUNDS = 3
FIRST_CALL_TOKENS = 2048

# Told the finished share of the work and what is running. It may raise to stop the benchmark.
Progress = Callable[[float, str], None]


@dataclass(frozen=True)
class _Slot:
    """One row's part of the time budget and of the progress bar."""

    title: str
    index: int
    rows: int
    deadline: float
    progress: Progress

    def seconds(self) -> float:
        """An even share of the time left, with one more share kept for checks and stages."""
        return max(0.0, self.deadline - time.monotonic()) / (self.rows - self.index + 1)

    def report(self, share: float, activity: str) -> None:
        self.progress((self.index + share) / self.rows, f"{self.title}: {activity}")


@dataclass
class Benchmark:
    """On a GPU it runs our kernel. On the CPU it runs the reference in its place."""

    device: torch.device
    variants: list[Variant]
    peers: list[Contender]
    shapes: list[Shape]
    dtypes: list[str]
    rounds: int = DEFAULT_ROUNDS
    seconds: float = math.inf

    def fall_back(self, results: Results) -> bool:
        """If the kernel cannot run on the device, prepare to show the error of its arithmetic and claim no speed."""
        kernel = self.variants[0].kernel
        try:
            kernel.kernel_name(self.device)
        except kernel.KernelUnavailable as reason:
            self.device, self.rounds = torch.device("cpu"), 0
            self.shapes = [shape.reduced() for shape in self.shapes]
            self.peers = [peer for peer in self.peers if peer.name == results.baseline]
            results.notes.append(
                "No supported GPU, so nothing is timed. The INT8 errors are those of the reference, which does the "
                f"kernel's arithmetic on the CPU, on a reduced shape. Cause: {reason}."
            )
            return True
        return False

    def run(self, results: Results, progress: Progress) -> Iterator[Row]:
        """Add to `results`, and yield each row when it is there. Raises DeviceLost."""
        deadline = time.monotonic() + self.seconds
        cases = [(shape, dtype) for dtype in self.dtypes for shape in self.shapes]
        if self._on_gpu:
            progress(0.0, "first calls")
            with self._device_scope():
                self._first_calls(results, *cases[0])
        for index, (shape, dtype) in enumerate(cases):
            slot = _Slot(f"{shape.name} {dtype}", index, len(cases), deadline, progress)
            if index and slot.seconds() == 0:
                results.notes.append(f"{slot.title} was not run: the time budget was spent.")
                continue
            with self._device_scope(), torch.inference_mode():
                row = self._row(results, shape, dtype, slot)
                torch.cuda.empty_cache()
            if row is not None:
                results.rows.append(row)
                yield row
        progress(1.0, "done")

    @property
    def _on_gpu(self) -> bool:
        return self.device.type == "cuda"

    def _device_scope(self) -> torch.cuda.device | nullcontext[None]:
        return torch.cuda.device(self.device) if self._on_gpu else nullcontext()

    def _first_calls(self, results: Results, shape: Shape, dtype: str) -> None:
        """Time each variant's first use in this process: compiling or loading it, and its self-check."""
        q = torch.randn(1, 8, FIRST_CALL_TOKENS, shape.head_dim, dtype=DTYPES[dtype], device=self.device)
        torch.cuda.synchronize()
        for variant in self.variants:
            cached = set(variant.kernel.cache_directory().rglob("*"))
            began = time.perf_counter()
            try:
                variant.fused(q, q, q, shape.causal)
                torch.cuda.synchronize()
            except Exception as error:  # The rows show the failure again, and count it.
                results.notes.append(f"The first call of {variant.name} failed: {describe(error)}")
                require_device(self.device, variant.name, "its first call")
                continue
            seconds = time.perf_counter() - began
            cold = set(variant.kernel.cache_directory().rglob("*")) != cached
            path = variant.kernel.kernel_name(self.device, variant.target, shape.head_dim)
            results.first_calls.append(FirstCall(variant.name, path, cold, seconds))

    def _row(self, results: Results, shape: Shape, dtype: str, slot: _Slot) -> Row | None:
        try:
            problem = Problem(shape, dtype, self.device)
        except RuntimeError as error:  # Out of memory, which is not one exception type on the CPU.
            results.notes.append(f"{slot.title} was not run: {describe(error)}")
            return None
        ours = [
            Trial(Contender(variant.name, "ours", variant.fused if self._on_gpu else variant.unfused), problem)
            for variant in self.variants
        ]
        trials = ours + [Trial(peer, problem) for peer in self.peers]
        for index, trial in enumerate(trials):
            slot.report(0.3 * index / len(trials), f"checking {trial.cell.name}")
            if trial.contender.setup_seconds > slot.seconds():
                trial.cell.detail = "the time budget does not cover its set-up"
            else:
                trial.check()
        if self.rounds:
            self._time(trials, slot)
        for variant, trial in zip(self.variants, ours, strict=True):
            if self._on_gpu and trial.accepted:
                slot.report(0.9, f"stages of {variant.name}")
                trial.attribute(variant)
        return Row(shape, dtype, [trial.cell for trial in trials])

    def _time(self, trials: list[Trial], slot: _Slot) -> None:
        deadline = time.monotonic() + slot.seconds()
        for trial in trials:
            if trial.accepted:
                trial.warm_up()
        for done in range(self.rounds):
            if done >= MIN_ROUNDS and time.monotonic() > deadline:
                break
            slot.report(0.3 + 0.6 * done / self.rounds, f"round {done + 1}")
            # A kernel inherits the clock speed that the one before it left, so the order changes every round.
            for trial in random.Random(done).sample(trials, len(trials)):
                if trial.accepted:
                    trial.time_round()
