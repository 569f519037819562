"""A kernel as the benchmark sees it, and our own variants."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from types import ModuleType

from torch import Tensor

from .results import Kind

# Called as (q, k, v, causal) on [batch, heads, tokens, dim], and returns that layout.
Attention = Callable[[Tensor, Tensor, Tensor, bool], Tensor]


class Unsupported(Exception):
    """A kernel is known not to take this shape, or not to run on this machine."""


@dataclass(frozen=True)
class Contender:
    name: str
    kind: Kind
    attention: Attention
    # Entered once around many calls, so that choosing a backend is not charged to each of them.
    context: Callable[[], AbstractContextManager[object]] = nullcontext
    # Preparation that every new shape needs. A time budget that cannot afford it skips the kernel.
    setup_seconds: float = 0.0


@dataclass(frozen=True)
class Variant:
    """One precision of our kernel, on the card's own code or on a forced target's."""

    kernel: ModuleType
    precision: str
    target: str | None = None

    @property
    def name(self) -> str:
        return f"int8-{self.precision}" + (f"@{self.target}" if self.target else "")

    def fused(self, q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Tensor:
        return self.kernel.attention(q, k, v, causal=causal, precision=self.precision, target=self.target)

    def unfused(self, q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Tensor:
        return self.kernel.reference_attention(q, k, v, causal=causal, precision=self.precision, target=self.target)


def variants(kernel: ModuleType, names: Iterable[str]) -> list[Variant]:
    """Read names such as "fast" and "accurate@sm_89"."""
    return [Variant(kernel, *read_variant(name, kernel.PRECISIONS, kernel.TARGETS)) for name in dict.fromkeys(names)]


def read_variant(name: str, settings: Sequence[str], targets: Sequence[str]) -> tuple[str, str | None]:
    setting, forced, target = name.partition("@")
    if setting not in settings or (forced and target not in targets):
        raise ValueError(
            f"Unknown variant {name!r}. Write one of {', '.join(settings)}, alone or followed by @ and a target "
            f"from {', '.join(targets)}."
        )
    return setting, target or None


def describe(error: Exception) -> str:
    """An exception's first line, short enough for a report."""
    lines = str(error).strip().splitlines()
    return lines[0][:300] if lines else type(error).__name__
