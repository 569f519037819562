"""One attention call, in the kernel's layout."""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor

from ..contract.masks import runs_dense

Shape = tuple[int, int, int, int, int]  # batch, heads, queries, keys, head dim


class Call(NamedTuple):
    """Views of shape [batch, heads, tokens, dim], and a mask that broadcasts over the scores."""

    q: Tensor
    k: Tensor
    v: Tensor
    mask: Tensor | None = None
    scale: float | None = None
    causal: bool = False
    wants_exact: bool = False  # the model marks the call as unfit for 8 bits
    wants_float32: bool = False  # it marks the call as unfit even for 16
    lse_out: Tensor | None = None  # float32 [batch, heads, queries], for the log-sum-exp that ring attention merges by

    @property
    def shape(self) -> Shape | None:
        q, k = self.q.shape, self.k.shape
        return (q[0], q[1], q[2], k[2], q[3]) if len(q) == len(k) == 4 else None

    @property
    def has_dense_mask(self) -> bool:
        return runs_dense(self.q, self.k, self.mask, self.causal)
