"""Checks the inputs that say where INT8 and sparsity act, for both INT8 Attention nodes."""

from typing import NamedTuple

from ..kernel.policy.block_list import BlockList


class Limits(NamedTuple):
    exact_blocks: BlockList
    dense_blocks: BlockList
    tolerance: str | float  # 0 without sparsity
    warnings: list[str]


def read_limits(
    window: tuple[float, float],
    exact_blocks: str,
    dense_blocks: str,
    sparsity: str,
    sparse_tolerance: float,
    dense_last_steps: int = 0,
) -> Limits:
    start, end = window
    if start > end:
        raise ValueError(f"start_percent ({start:g}) is after end_percent ({end:g}).")
    exact, dense = BlockList.parse(exact_blocks), BlockList.parse(dense_blocks, "dense_blocks")
    if sparsity != "off":
        return Limits(exact, dense, sparse_tolerance or sparsity, [])
    # Not sparse_warm_up, which workflows from release 0.2 hold at that release's default.
    given = {"sparse_tolerance": sparse_tolerance, "dense_last_steps": dense_last_steps, "dense_blocks": dense.ranges}
    unused = [f"{name} was not used, because sparsity is off." for name in given if given[name]]
    return Limits(exact, dense, 0.0, unused)
