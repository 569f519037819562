"""What sparse attention costs beside the dense call, on Gaussian input, which has nothing to skip. It needs a GPU."""

import statistics
from functools import partial

import torch

from int8_attention import kernel
from int8_attention.bench import meters
from int8_attention.bench.problem import Problem
from int8_attention.bench.shapes import SHAPES

ROUNDS, CALLS = 9, 4


def time_over_dense(problem: Problem, target: str | None) -> float:
    """The median over rounds, in each of which both kernels run."""
    qkv = problem.q, problem.k, problem.v
    calls = [partial(run, *qkv, target=target) for run in (kernel.sparse_attention, kernel.attention)]
    rounds = [[meters.time_calls(call, CALLS, problem.device)[0] for call in calls] for _ in range(1 + ROUNDS)]
    return statistics.median(sparse / dense for sparse, dense in rounds[1:])


if __name__ == "__main__":
    print(torch.cuda.get_device_name())
    small, large = (Problem(SHAPES[name], "bf16", torch.device("cuda")) for name in ("wan-480p", "wan-720p"))
    for target in (None, "sm_89"):
        ratio = time_over_dense(small, target)
        print(f"wan-480p, {kernel.kernel_name(small.device, target)}: {ratio:.2f}x the dense time")
    stages = meters.stages_ms(kernel, partial(kernel.sparse_attention, small.q, small.k, small.v, density=0.2))
    print("wan-480p at density 0.2:", ", ".join(f"{name} {ms:.2f} ms" for name, ms in stages.items()))
    peak = meters.peak_bytes(partial(kernel.sparse_attention, large.q, large.k, large.v))
    print(f"wan-720p: peak extra memory of {peak / large.q.nbytes:.2f} times Q")
