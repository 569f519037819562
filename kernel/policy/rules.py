"""The policy: a call and its site go in, and a route or a reason comes out."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

from ..contract.errors import AttentionError
from ..contract.tiles import PRECISIONS
from .call import Call
from .engine import Engine, Fit
from .guard import DEFAULT_MAX_ERROR, Guard, Layer
from .probe import Probe
from .route import EXACT_BACKEND, STOCK, Declined, Route, Site
from .tally import Move, Tally

OVER_MAX_ERROR = Declined("over max_error", exact=True)
SPOILED_INPUTS = Declined("the call's inputs are not finite", exact=True)


@dataclass(frozen=True)
class Settings:
    precision: str = PRECISIONS[0]
    min_tokens: int = 0  # 0 leaves it to the card's speed rule
    engine: str = "auto"
    exact_blocks: frozenset[int] = frozenset()
    max_error: float = DEFAULT_MAX_ERROR  # 0 turns the guard off
    include_exact_calls: bool = False
    tolerance: float = 0.0  # of sparse attention; 0 is dense
    stock_backends: tuple[SDPBackend, ...] = ()  # the order in which the host has SDPA try them, if not torch's own


class Policy:
    """The state of one sampling run. Nothing outlives it, so a seed gives the same picture whatever ran before."""

    def __init__(self, settings: Settings, steps: int = 1, seed: int = 0, tally: Tally | None = None) -> None:
        self.settings = settings
        self.tally = Tally() if tally is None else tally
        self.engine = Engine(settings.engine, settings.min_tokens, settings.stock_backends)
        self._guard = Guard(settings.max_error, settings.tolerance, steps)
        self._seed = seed
        precision, tolerance = settings.precision, settings.tolerance
        sparse = [Route(precision, tolerance=tolerance / part) for part in (1, 2) if tolerance]
        self._ladder = [*sparse, *map(Route, PRECISIONS[PRECISIONS.index(precision) :])]

    def choose(self, site: Site, call: Call) -> Route | Declined:
        """How the call would run now. It runs nothing."""
        fit = self.engine.fit(call)
        return self._decline(site, call, fit) or self._climb(site, fit, self._guard.layer(site, call))[1]

    def attend(self, site: Site, call: Call, backend: str = EXACT_BACKEND) -> Tensor | Declined:
        """Runs and counts the call, or says why the caller must. `backend` names what would run without us."""
        fit = self.engine.fit(call)
        answer = self._decline(site, call, fit) or self._run(site, call, fit)
        if isinstance(answer, Declined):
            self.tally.declined(answer.reason, call.shape, EXACT_BACKEND if answer.exact else backend, not fit.kernel)
        return answer

    def _decline(self, site: Site, call: Call, fit: Fit) -> Declined | None:
        settings, guarded = self.settings, self.settings.max_error > 0
        if fit.kernel and site.block in settings.exact_blocks:
            return Declined("listed in exact_blocks", exact=True)
        if fit.kernel and site.least == STOCK:
            return Declined("over the profile's error budget", exact=True)
        if reason := fit.refusals[settings.precision]:
            return Declined(reason)
        if not site.in_window:
            return Declined("outside start_percent to end_percent")
        # Models mark masked calls as exact because other 8-bit kernels mishandle masks.
        excused = guarded and call.mask is not None
        if (call.wants_float32 or (call.wants_exact and not excused)) and not settings.include_exact_calls:
            return Declined("the model asks for exact attention")
        if call.q.dtype == torch.float32 and not guarded and settings.engine != "reference":
            return Declined("float32 needs the guard, and max_error is 0")
        if call.dropout or (torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in call[:4])):
            return Declined("needs gradients or dropout")
        return None

    def _climb(self, site: Site, fit: Fit, layer: Layer) -> tuple[int, Route | Declined]:
        """The cheapest rung that the layer, the site and the call all allow, and its route."""
        least = site.least
        if site.warming_up and self._ladder[0].tolerance and not fit.refusals[self._ladder[0].name]:
            least = PRECISIONS[-1]
        for rung, route in enumerate(self._ladder[layer.rung :], layer.rung):
            if PRECISIONS.index(route.precision) < PRECISIONS.index(least):
                continue
            if not route.tolerance:
                refusal = fit.refusals[route.name]
                return rung, Declined(refusal, exact=True) if refusal else Route(route.precision, site.k_range)
            if not (site.warming_up or fit.refusals[route.name]):
                # Nothing of the prompt goes in: CFG would multiply any difference between its two draws.
                seed = hash((self._seed, site.noise_level, site.block or 0)) % 2**63
                return rung, route._replace(seed=seed)
        return len(self._ladder), OVER_MAX_ERROR

    def _run(self, site: Site, call: Call, fit: Fit) -> Tensor | Declined:
        """Measures the call when it is due, and moves up the ladder until a result passes."""
        layer, probe = self._guard.layer(site, call), None
        rung, route = self._climb(site, fit, layer)
        while isinstance(route, Route):
            try:
                result, density = self.engine.run(route, call)
            except AttentionError as error:
                fit.refusals[route.name] = str(error)
                return self._decline(site, call, fit) or self._run(site, call, fit)
            if probe or self._guard.is_due(layer, site.step, route):
                layer.probes += 1
                probe = probe or Probe(call, hash((self._seed, site.block or 0, layer.probes)))
                reading = probe.read(result, density)
                if not self._guard.passes(reading):
                    del result  # before the next one is allocated
                    if not math.isfinite(reading.worst) and not all(t.isfinite().all() for t in call[:3]):
                        return SPOILED_INPUTS
                    layer.rung = rung + 1
                    rung, route = self._climb(site, fit, layer)
                    self.tally.moved(Move(site, route.name if isinstance(route, Route) else STOCK, reading.worst))
                    continue
                layer.approve(site.step, route)
                self.tally.passed(reading)
            self.tally.ran(route, call.shape, fit.kernel)
            return result
        return route
