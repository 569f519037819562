"""Inputs for one shape, with the exact answer that every kernel is checked against."""

import numpy
import torch

from ..kernel import exact_attention
from ..kernel.policy.probe import compare
from .results import Errors
from .shapes import Shape

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
CHECKED_ROWS = 256
LAST_ROWS = 32


class Problem:
    """Gaussian q, k and v as [batch, heads, tokens, dim] views of token-major memory, as models hand them over."""

    def __init__(self, shape: Shape, dtype: str, device: torch.device) -> None:
        generator = torch.Generator(device).manual_seed(0)

        def noise(tokens: int) -> torch.Tensor:
            size = (shape.batch, tokens, shape.heads, shape.head_dim)
            return torch.randn(size, dtype=DTYPES[dtype], device=device, generator=generator).transpose(1, 2)

        self.shape, self.device = shape, device
        self.q, self.k, self.v = noise(shape.queries), noise(shape.keys), noise(shape.keys)
        self.rows = _checked_rows(shape.queries).to(device)
        mask = self.rows[:, None] >= torch.arange(shape.keys, device=device) if shape.causal else None
        self.exact = exact_attention(self.q[:, :, self.rows], self.k, self.v, mask)

    def errors(self, output: torch.Tensor) -> Errors | None:
        """None if any value of the whole output is not finite."""
        if output.shape != self.q.shape:
            raise ValueError(f"the result has shape {tuple(output.shape)}, not {tuple(self.q.shape)}")
        if not (output.amax().isfinite() and output.amin().isfinite()):  # Neither copies the output.
            return None
        got, exact = output[:, :, self.rows].double(), self.exact.double()
        difference = (got - exact).abs()
        return Errors(
            max_abs=difference.max().item(),
            mean_abs=difference.mean().item(),
            p99_abs=float(numpy.percentile(difference.cpu().numpy(), 99)),
            cosine=torch.cosine_similarity(got.flatten(), exact.flatten(), dim=0).item(),
            relative_l2=(difference.norm() / exact.norm()).item(),
            worst_head_l2=(difference.norm(dim=(2, 3)) / exact.norm(dim=(2, 3))).max().item(),
            gain=compare(got, exact, self.v.mean(2, keepdim=True, dtype=torch.float32))[2].item(),
        )


def _checked_rows(queries: int) -> torch.Tensor:
    """Rows spread over the sequence, and the last ones, where partly filled tiles go wrong."""
    spread = torch.randperm(queries, generator=torch.Generator().manual_seed(0))[: CHECKED_ROWS - LAST_ROWS]
    return torch.cat([spread, torch.arange(max(0, queries - LAST_ROWS), queries)]).unique()
