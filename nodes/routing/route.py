"""The route of each attention call in one model call of the INT8 Attention node, and the probes taken on the way."""

from collections.abc import Hashable
from typing import TYPE_CHECKING

from torch import Tensor

from ..schedules.profile import LADDER, STOCK, Level
from .call import Call
from .engine import Plan
from .evaluation import Evaluation
from .guard import Guard, Layer, Mended, Probed
from .probe import Probes, can_mend, probe_and_mend
from .tally import Shape

if TYPE_CHECKING:
    from .router import Router

STOCK_RUNG = LADDER.index(STOCK)
OVER_MAX_ERROR = "over max_error"
MENDED_BLOCKS = 2  # about 7 ms of Flux on the fastest cards, where a slow host needs 4 to start a step


class RoutedEvaluation(Evaluation):
    """Runs thousands of times per image, so all that can be is worked out once per model call."""

    def __init__(
        self, router: "Router", lane: Hashable, scale: float, level: Level | None, refusal: str | None
    ) -> None:
        super().__init__(router.engine, router.block_numbers, router.settings.precision)
        self.exact_blocks = router.exact_blocks
        self.kernels: set[str] = set()
        self.probes = Probes()
        self.mended: list[Mended] = []
        self._pause_allocations = router.pause_allocations
        self._refusal = refusal
        self._first_rung = LADDER.index(router.settings.precision)
        self._list_scale = scale
        self._level = level
        self._step = router.step
        self._guard = router.guard
        self._layers = router.guard.lanes[lane] if router.guard else {}
        self._last_block = router.last_block
        if self._last_block is not None:
            self._last_block = max((layer.block for layer in self._layers.values()), default=self._last_block)
        self._choice: tuple[Layer | None, int, float] = (None, 0, 1.0)

    def choose(self, plan: Plan, shape: Shape) -> str | None:
        rung, scale, block = self._first_rung, self._list_scale, self.cursor.block
        if self._refusal:
            return self._refusal
        if block in self.exact_blocks:
            return "listed in exact_blocks"
        if self._level and block < len(self._level.scales):
            rung, scale = max(rung, LADDER.index(self._level.precisions[block])), self._level.scales[block]
            if rung == STOCK_RUNG:
                return "over the profile's error budget"
        layer = None
        if self._guard:
            site = (block, self.cursor.position, shape)
            layer = self._layers.get(site) or self._layers.setdefault(site, self._guard.new_layer(block, shape[2]))
            if layer.unread:
                self._guard.settle(layer)
            if layer.rung == STOCK_RUNG:
                return OVER_MAX_ERROR
            rung = max(rung, layer.rung)
        self._choice = (layer, rung, scale)
        return plan.refusals[LADDER[rung]]

    def run(self, plan: Plan, call: Call) -> Tensor | None:
        layer, rung, scale = self._choice
        precision = LADDER[rung]
        result = self.engine.run(plan, call, precision, scale)
        self.outcomes.append((plan.refusals[precision] or precision, plan.shape))
        if result is not None:
            self.kernels.add(plan.kernel)
            if self._guard and layer and (self._guard.every_step or layer.is_due(rung, scale, self._step)):
                with self._pause_allocations():
                    self._probe(self._guard, (layer, rung, scale), call, result)
        return result

    def _probe(self, guard: Guard, probed: Probed, call: Call, result: Tensor) -> None:
        """The last blocks mend their own results, so they can keep the GPU busy while the host reads the others."""
        blocks_left = -1 if self._last_block is None else self._last_block - self.cursor.block
        near_the_end = 0 <= blocks_left <= MENDED_BLOCKS and can_mend(call)
        if near_the_end and blocks_left < MENDED_BLOCKS:
            figures = probe_and_mend(call, result, self._step, guard.max_error)
            self.mended.append(Mended(probed, figures, self._step, self.outcomes[-1]))
            return
        self.probes.add(probed, call, result, self._step)
        if near_the_end:
            self.probes.send(result)
