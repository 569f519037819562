"""The kernels that sample, each as its own node runs it."""

import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from ... import kernel
from .. import peers
from ..contenders import Contender, read_variant
from ..results import Kind


class Place(NamedTuple):
    """Where in a run a call is. Both prompts of CFG have the same."""

    seed: int  # of the draws: one for each layer of a batch, at every step
    step: int
    steps: int


# Returns the result, and the share of tiles computed where that is known.
Attention = Callable[[Tensor, Tensor, Tensor, Place], tuple[Tensor, Tensor | None]]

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
    sparse: bool = False

    @property
    def warms_up(self) -> bool:
        """Whether stock attention takes its first steps, as in the node of the sparse peers."""
        return self.kind == "approximate"


def peer(contender: Contender) -> Entrant:
    def attention(q: Tensor, k: Tensor, v: Tensor, place: Place) -> tuple[Tensor, None]:
        with contender.context():
            return contender.attention(q, k, v, False), None

    return Entrant(contender.name, contender.kind, attention, sparse=contender.kind == "approximate")


STOCK = peer(peers.SDPA)


def ours(names: Iterable[str], reference: bool) -> list[Entrant]:
    """Read names such as "fast" and "aggressive@sm_89"."""
    settings = (*kernel.PRECISIONS, *kernel.TOLERANCES)
    return [_ours(*read_variant(name, settings, kernel.TARGETS), reference) for name in dict.fromkeys(names)]


def _ours(setting: str, target: str | None, reference: bool) -> Entrant:
    def dense(q: Tensor, k: Tensor, v: Tensor, place: Place) -> tuple[Tensor, None]:
        run = kernel.reference_attention if reference else kernel.attention
        return run(q, k, v, precision=setting, target=target), None

    def sparse(q: Tensor, k: Tensor, v: Tensor, place: Place) -> tuple[Tensor, Tensor]:
        run = kernel.reference_sparse_attention if reference else kernel.sparse_attention
        tolerance = kernel.tolerance_at(setting, place.step / place.steps, (place.step + 1) / place.steps)
        return run(q, k, v, tolerance=tolerance, seed=place.seed, step=place.step, target=target, return_density=True)

    name = f"int8-{setting}" + (f"@{target}" if target else "")
    if setting in kernel.PRECISIONS:
        return Entrant(name, "ours", dense)
    return Entrant(name, "ours", sparse, sparse=True)
