"""What the kernel's tests share: the things that compute attention, inputs, and the float64 oracle."""

from dataclasses import dataclass, replace

import pytest
import torch
import torch.nn.functional as F

from int8_attention import kernel

# One of each distinct code path: sm_86 has sm_89's, and sm_121 has sm_120's. sm_100 has no run of its own.
GPU_TARGETS = [None, "sm_75", "sm_80", "sm_89", "sm_120"]
LIMIT = {"fast": 0.03, "accurate": 0.02}
# Between kernel and reference, whatever the input: each may round an integer or an output the other way.
AGREEMENT = 0.006


@dataclass(frozen=True)
class Engine:
    device: str
    precision: str
    target: str | None = None
    tolerance: float | None = None  # makes every call sparse

    def __str__(self):
        name = "reference" if self.device == "cpu" else self.target or "native"
        return f"{name}-{self.precision}" + "-sparse" * (self.tolerance is not None)

    def __call__(self, *arguments, **options):
        if self.tolerance is not None:
            return self.sparse(*arguments, tolerance=self.tolerance, **options)
        function = kernel.reference_attention if self.device == "cpu" else kernel.attention
        return function(*arguments, precision=self.precision, target=self.target, **options)

    def sparse(self, *arguments, **options):
        function = kernel.reference_sparse_attention if self.device == "cpu" else kernel.sparse_attention
        return function(*arguments, precision=self.precision, target=self.target, **options)

    @property
    def reference(self):
        """It runs wherever its inputs are."""
        return replace(self, device="cpu")

    def inputs(self, batch, heads, queries, keys, dim, *, kv_heads=None, dtype=torch.bfloat16, seed=0):
        """N(0, 1) views of token-major memory: the same numbers on any device, so the CPU tries the GPU's limits."""
        generator = torch.Generator().manual_seed(seed)
        return [
            torch.randn(batch, tokens, count, dim, generator=generator).to(self.device, dtype).transpose(1, 2)
            for tokens, count in ((queries, heads), (keys, kv_heads or heads), (keys, kv_heads or heads))
        ]

    def noise(self, *shape, seed=1):
        return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(self.device)

    def video(self, batch, heads, tokens, dim, *, kv_heads=None, seed=0):
        """Inputs with structure to use: each token attends mostly to its neighbours, whose values are alike."""
        q, k, v = self.inputs(batch, heads, tokens, tokens, dim, kv_heads=kv_heads, dtype=torch.float32, seed=seed)
        rates, phases = self.noise(2, dim, seed=seed + 1)
        waves = (torch.linspace(0, 6, tokens, device=self.device)[:, None] * rates + 6 * phases).sin()
        place = waves * (8 / dim**0.5) ** 0.5
        return [t.bfloat16() for t in (q / 2 + place, k / 2 + place, v / 2 + waves.roll(1, 1))]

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
            assert worst_head(out, self.reference(q, k, v, mask, **options)) < AGREEMENT
        return out


def _parameter(engine):
    return pytest.param(engine, id=str(engine), marks=[pytest.mark.gpu] if engine.device == "cuda" else [])


_ON_GPU = [_parameter(Engine("cuda", p, target)) for target in GPU_TARGETS for p in kernel.PRECISIONS]
gpu_engines = pytest.mark.parametrize("engine", _ON_GPU)
_ALL = [_parameter(Engine("cpu", p)) for p in kernel.PRECISIONS] + _ON_GPU
all_engines = pytest.mark.parametrize("engine", _ALL)
# With so low a tolerance a sparse call must meet the dense limits.
_SPARSE = [Engine("cpu", "fast", None, 0.002), *(Engine("cuda", "fast", target, 0.002) for target in (None, "sm_89"))]
dense_and_sparse_engines = pytest.mark.parametrize("engine", [*_ALL, *map(_parameter, _SPARSE)])
# For what depends on the draw alone, which the precision does not change.
_DRAWING = [Engine("cpu", "accurate", "sm_89"), *(Engine("cuda", "fast", target) for target in (None, "sm_89"))]
drawing_engines = pytest.mark.parametrize("engine", list(map(_parameter, _DRAWING)))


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
