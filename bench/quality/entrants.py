"""The kernels that sample, each with the warm-up that its own node gives it."""

import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from torch import Tensor

from ... import kernel
from .. import peers
from ..contenders import Contender, read_variant
from ..results import Kind

# Called as (q, k, v, seed of the draws). Returns the result, and the share of tiles computed where that is known.
Attention = Callable[[Tensor, Tensor, Tensor, int], tuple[Tensor, Tensor | None]]

_sol = functools.partial(functools.partial, peers.kitchen_sol)
PEERS: dict[str, Callable[[str], Contender]] = {
    **{name: peers.PEERS[name] for name in ("sdpa-flash2", "flash3", "kitchen", "sage")},
    "sol": _sol(tau=1.3, token_aug=256),  # the defaults of ComfyUI's sparse node
    "sol-0.5": _sol(tau=0.5, token_aug=256),
    "spark-20": _sol(topk_ratio=0.2, key_order_from=0),
}


@dataclass(frozen=True)
class Entrant:
    name: str
    kind: Kind
    attention: Attention
    # The dense kernel that takes a sparse one's first steps.
    warm_up: "Entrant | None" = None


def peer(contender: Contender) -> Entrant:
    def attention(q: Tensor, k: Tensor, v: Tensor, seed: int) -> tuple[Tensor, None]:
        with contender.context():
            return contender.attention(q, k, v, False), None

    return Entrant(contender.name, contender.kind, attention, STOCK if contender.kind == "approximate" else None)


STOCK = peer(peers.SDPA)


def ours(names: Iterable[str], reference: bool) -> list[Entrant]:
    """Read names such as "fast" and "aggressive@sm_89"."""
    settings = (*kernel.PRECISIONS, *kernel.TOLERANCES)
    return [_ours(*read_variant(name, settings, kernel.TARGETS), reference) for name in dict.fromkeys(names)]


def _ours(setting: str, target: str | None, reference: bool) -> Entrant:
    def dense(q: Tensor, k: Tensor, v: Tensor, seed: int) -> tuple[Tensor, None]:
        run = kernel.reference_attention if reference else kernel.attention
        return run(q, k, v, precision=setting, target=target), None

    def sparse(q: Tensor, k: Tensor, v: Tensor, seed: int) -> tuple[Tensor, Tensor]:
        run = kernel.reference_sparse_attention if reference else kernel.sparse_attention
        return run(q, k, v, tolerance=kernel.TOLERANCES[setting], seed=seed, target=target, return_density=True)

    name = f"int8-{setting}" + (f"@{target}" if target else "")
    if setting in kernel.PRECISIONS:
        return Entrant(name, "ours", dense)
    return Entrant(name, "ours", sparse, _ours("accurate", target, reference))
