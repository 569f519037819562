"""Small calls of every kind, for compute-sanitizer: see test_sanitizer.py. The arguments are targets."""

import sys
from pathlib import Path

import torch

sys.path[0] = str(Path(__file__).resolve().parents[2])

import kernel  # noqa: E402


def calls(target, precision):
    def attend(queries, keys, dim, mask=None, causal=False, offset=0):
        # Each tensor ends where its allocation ends, so that a read past it is seen.
        q, k, v = (
            torch.randn(offset + heads * n * dim, dtype=torch.bfloat16, device="cuda")[offset:].view(1, heads, n, dim)
            for heads, n in ((2, queries), (1, keys), (1, keys))
        )
        assert kernel.attention(q, k, v, mask, causal=causal, precision=precision, target=target).isfinite().all()

    padding = torch.randn(701, device="cuda").bfloat16()
    padding[:300] = -torch.inf
    attend(1, 1, 128)
    attend(203, 701, 128)
    attend(203, 701, 128, padding)
    attend(203, 136, 128, torch.rand(203, 136, device="cuda") > 0.5)
    attend(333, 333, 40, causal=True)
    attend(5, 67, 250, offset=1)


with torch.no_grad():
    for name in sys.argv[1:]:
        for precision in kernel.PRECISIONS:
            calls(None if name == "native" else name, precision)
print("all calls made")
