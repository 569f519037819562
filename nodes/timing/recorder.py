"""Measures one sampler run."""

from collections.abc import Callable
from time import perf_counter
from typing import Any

from .attention import AttentionSampler, Sample, summarize_attention
from .clock import Clock
from .statistics import step_statistics
from .steps import StepTimeline

# The least time between two updates of the live chart.
UPDATE_SECONDS = 0.25
# After a step this long, waiting for the device costs nothing by comparison, and the chart does not lag a step.
WAIT_SECONDS = 2.0


class Recorder:
    def __init__(self, clock: Clock, split_stages: bool, show_progress: Callable[[list[float]], None]) -> None:
        self.clock = clock
        self.attention = AttentionSampler(clock, split_stages)
        self.timeline = StepTimeline(clock)
        self._show_progress = show_progress
        self._warmup_samples: list[Sample] = []
        self._stepped_at = self._shown_at = perf_counter()
        self._calls = 0

    def step(self, preview: Callable[[], Any]) -> Any:
        """Stands in for the sampler's callback, and runs the real one off the clock."""
        self.timeline.enter_callback()
        now = perf_counter()
        seconds = now - self._stepped_at
        if self.timeline.steps == 1:
            self._warmup_samples = self.attention.cut()
        else:
            self.attention.pace((self.attention.calls - self._calls) / seconds)
        result = preview()
        if now - self._shown_at >= UPDATE_SECONDS:
            self._shown_at = now
            self._show_progress(self.timeline.step_ms(wait=seconds >= WAIT_SECONDS))
        self._calls, self._stepped_at = self.attention.calls, perf_counter()
        self.timeline.leave_callback()
        return result

    def finish(self) -> dict[str, Any]:
        """Waits for the device and returns the run's figures."""
        self.timeline.finish()
        step_ms = self.timeline.step_ms(wait=True)
        statistics = step_statistics(step_ms)
        attention = None
        if statistics:
            samples, elapsed_ms = self.attention.cut(), sum(step_ms) - self.timeline.first_callback_ms
            if len(step_ms) == 1:
                samples, elapsed_ms = self._warmup_samples + samples, step_ms[0]
            attention = summarize_attention(samples, elapsed_ms, statistics["mean_ms"])
        return {
            "device": self.clock.name,
            "step_ms": step_ms,
            "evaluations": self.timeline.evaluations,
            "attention_calls": self.attention.calls,
            "attention_values": self.attention.values,
            "statistics": statistics,
            "attention": attention,
            "peak_vram_bytes": self.clock.peak_memory(),
        }
