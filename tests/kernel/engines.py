"""What the kernel's tests share: the things that compute attention, inputs, and the float64 oracle."""

from dataclasses import dataclass

import pytest
import torch
import torch.nn.functional as F

from int8_attention import kernel

# One of each distinct code path: sm_86 has sm_89's, and sm_100 and sm_121 have sm_120's.
GPU_TARGETS = [None, "sm_75", "sm_80", "sm_89", "sm_120"]
LIMIT = {"fast": 0.03, "accurate": 0.02}


@dataclass(frozen=True)
class Engine:
    device: str
    precision: str
    target: str | None = None

    def __str__(self):
        return f"{'reference' if self.device == 'cpu' else self.target or 'native'}-{self.precision}"

    def __call__(self, *arguments, **options):
        function = kernel.reference_attention if self.device == "cpu" else kernel.attention
        return function(*arguments, precision=self.precision, target=self.target, **options)

    def inputs(self, batch, heads, queries, keys, dim, *, kv_heads=None, dtype=torch.bfloat16, seed=0):
        """N(0, 1) views of token-major memory."""
        generator = torch.Generator(self.device).manual_seed(seed)
        return [
            torch.randn(batch, tokens, count, dim, generator=generator, device=self.device).to(dtype).transpose(1, 2)
            for tokens, count in ((queries, heads), (keys, kv_heads or heads), (keys, kv_heads or heads))
        ]

    def noise(self, *shape, seed=1):
        return torch.randn(shape, generator=torch.Generator(self.device).manual_seed(seed), device=self.device)

    def check(self, q, k, v, mask=None, limit=None, **options):
        """Hold the result to float64 and, on a GPU, much more tightly to the reference."""
        out = self(q, k, v, mask, **options)
        assert (out.shape, out.dtype) == (q.shape, q.dtype)
        assert out.transpose(1, 2).is_contiguous()
        assert out.isfinite().all()
        exact = oracle(q, k, v, mask, scale=options.get("scale"), causal=options.get("causal", False))
        limit = limit or LIMIT[self.precision]
        assert worst_head(out, exact) < limit
        # A mean over all rows would hide a bad tail.
        assert worst_head(out[:, :, -8:], exact[:, :, -8:]) < 2 * limit
        if self.device != "cpu":
            reference = kernel.reference_attention(
                q, k, v, mask, precision=self.precision, target=self.target, **options
            )
            assert worst_head(out, reference) < limit / 5
        return out


def _parameter(engine):
    return pytest.param(engine, id=str(engine), marks=[pytest.mark.gpu] if engine.device == "cuda" else [])


_ON_GPU = [_parameter(Engine("cuda", p, target)) for target in GPU_TARGETS for p in kernel.PRECISIONS]
gpu_engines = pytest.mark.parametrize("engine", _ON_GPU)
all_engines = pytest.mark.parametrize("engine", [_parameter(Engine("cpu", p)) for p in kernel.PRECISIONS] + _ON_GPU)


def oracle(q, k, v, mask=None, *, scale=None, causal=False):
    if mask is not None:
        mask = (mask if mask.dtype == torch.bool else mask.double()).expand(*q.shape[:3], k.shape[2])
        if causal:
            visible = torch.ones(mask.shape[2:], dtype=torch.bool, device=q.device).tril()
            mask, causal = mask & visible if mask.dtype == torch.bool else mask.where(visible, -torch.inf), False
    return F.scaled_dot_product_attention(
        q.double(), k.double(), v.double(), mask, is_causal=causal, scale=scale, enable_gqa=True
    )


def worst_head(out, expected):
    """The largest relative L2 error of any head."""
    difference, size = (t.norm(dim=(2, 3)) for t in (out.double() - expected.double(), expected.double()))
    return (difference / size.clamp(min=1e-300)).max().item()
