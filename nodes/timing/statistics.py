"""Figures for a list of step times."""

import numpy as np


def duration(ms: float) -> str:
    return f"{ms / 1000:.2f} s" if ms >= 10_000 else f"{ms:.0f} ms" if ms >= 1000 else f"{ms:.1f} ms"


def step_statistics(step_ms: list[float]) -> dict[str, float] | None:
    """The first step is warm-up (compiling, loading weights on demand) and counts only if it is the only one."""
    if not step_ms:
        return None
    steady = np.array(step_ms[1:] or step_ms)
    return {
        "warmup_ms": step_ms[0],
        "median_ms": float(np.median(steady)),
        "mean_ms": float(steady.mean()),
        "p95_ms": float(np.percentile(steady, 95)),
        "std_ms": float(steady.std(ddof=1)) if len(steady) > 1 else 0.0,
        "steps_per_second": float(1000 / steady.mean()),
        "total_ms": sum(step_ms),
    }
