"""Small calls of every kind, for compute-sanitizer: see test_sanitizer.py. The arguments are the tool and a target."""

import sys
from pathlib import Path

import torch

sys.path[0] = str(Path(__file__).resolve().parents[2])

import kernel  # noqa: E402


def let_every_lane_arrive():
    """Racecheck does not credit a warp's reads to the one lane that releases a tile after __syncwarp."""
    sources = kernel.runtime.cards.sources()
    for name, one_lane, all_lanes in (
        ("wgmma.cuh", "elect.sync _|chosen, -1; @chosen mbarrier", "mbarrier"),
        ("attention_wgmma.cu", "init(4 * kConsumers)", "init(128 * kConsumers)"),
    ):
        assert one_lane in sources[name]
        sources[name] = sources[name].replace(one_lane, all_lanes)
    kernel.runtime.cards.sources = lambda: sources


def calls(target, precision):
    def attend(queries, keys, dim, mask=None, offset=0, function=kernel.attention, dtype=torch.bfloat16, **options):
        # Each tensor ends where its allocation ends, so that a read past it is seen.
        q, k, v = (
            torch.randn(offset + heads * n * dim, dtype=dtype, device="cuda")[offset:].view(1, heads, n, dim)
            for heads, n in ((2, queries), (1, keys), (1, keys))
        )
        results = function(q, k, v, mask, precision=precision, target=target, **options)
        assert all(result.isfinite().all() for result in results)

    padding = torch.randn(701, device="cuda").bfloat16()
    padding[:300] = -torch.inf
    attend(1, 1, 128)
    attend(203, 701, 128)
    attend(203, 701, 128, padding)
    attend(203, 136, 128, torch.rand(203, 136, device="cuda") > 0.5)
    attend(203, 701, 64, dtype=torch.float32, return_lse=True)
    attend(300, 701, 40)
    attend(333, 333, 40, causal=True)
    attend(5, 67, 250, offset=1)
    attend(203, 2701, 64, function=kernel.sparse_attention, density=0.4, return_density=True)
    attend(203, 701, 128, padding, function=kernel.sparse_attention)


tool, target = sys.argv[1:]
if tool == "racecheck":
    let_every_lane_arrive()
with torch.no_grad():
    for precision in kernel.PRECISIONS:
        calls(None if target == "native" else target, precision)
print("all calls made")
