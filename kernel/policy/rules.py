"""The policy: a call and its site go in, and a route or a reason comes out."""

from __future__ import annotations

import math
import zlib
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

from ..contract.errors import AttentionError, KernelUnavailable, is_out_of_memory
from ..contract.sparsity import tolerance_at
from ..contract.tiles import PRECISIONS
from .call import Call
from .engine import Engine, Fit
from .guard import DEFAULT_MAX_ERROR, Guard, Layer
from .probe import Probe, is_capturing
from .route import EXACT_BACKEND, LADDER, SLOWER, STOCK, Declined, Detour, Route, Site
from .tally import Move, Tally

SPOILED_INPUTS = Declined("the call's inputs are not finite", exact=True)


@dataclass(frozen=True)
class Settings:
    precision: str = PRECISIONS[0]
    min_tokens: int = 0  # 0 leaves it to the card's speed rule
    engine: str = "auto"
    exact_blocks: frozenset[int] = frozenset()
    max_error: float = DEFAULT_MAX_ERROR  # 0 turns the guard off
    include_exact_calls: bool = False
    tolerance: str | float = 0.0  # of sparse attention, as `tolerance_at` takes it; 0 is dense
    dense_blocks: frozenset[int] = frozenset()
    text_last: bool = False
    stock_backends: tuple[SDPBackend, ...] = ()  # the order in which the host has SDPA try them, if not torch's own


class Policy:
    """The state of one sampling run. Nothing outlives it, so a seed gives the same picture whatever ran before."""

    def __init__(
        self, settings: Settings, steps: int = 1, seed: int = 0, tally: Tally | None = None, first_step: int = 0
    ) -> None:
        """`first_step` counts the steps of the whole schedule that came before this run."""
        self.settings = settings
        self.tally = Tally() if tally is None else tally
        self.engine = Engine(settings.engine, settings.min_tokens, settings.stock_backends)
        self._guard = Guard(settings.max_error, steps)
        self._seed, self._first_step = seed, first_step
        # A sparse rung holds its share of the step's tolerance.
        precision = settings.precision
        sparse = [Route(precision, tolerance=share) for share in (1, 0.5) if settings.tolerance]
        self._ladder = [*sparse, *map(Route, PRECISIONS[PRECISIONS.index(precision) :])]

    def choose(self, site: Site, call: Call) -> Route | Declined:
        """How the call would run now. It runs nothing."""
        fit = self.engine.fit(call)
        return self._decline(site, call, fit) or self._climb(site, call, fit, self._guard.layer(site, call), {})[1]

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
            return Declined(Detour.OVER_BUDGET.value, exact=True)
        if reason := fit.obstacle or self._refusal(call, fit):
            return Declined(reason)
        if not site.in_window:
            return Declined("outside start_percent to end_percent")
        # Models mark masked calls as exact because other 8-bit kernels mishandle masks.
        excused = guarded and call.mask is not None
        if (call.wants_float32 or (call.wants_exact and not excused)) and not settings.include_exact_calls:
            return Declined("the model asks for exact attention")
        if call.q.dtype == torch.float32 and not guarded and settings.engine != "reference":
            return Declined("float32 needs the guard, and max_error is 0")
        if torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in call[:4]):
            return Declined("needs gradients or dropout")
        return None

    def _refusal(self, call: Call, fit: Fit) -> str | None:
        """A sparse call can be faster than stock attention where a dense one is not."""
        if self.settings.tolerance and not self.engine.refusal(self._ladder[0], call, fit):
            return None
        return self.engine.refusal(Route(self.settings.precision), call, fit)

    def _climb(
        self, site: Site, call: Call, fit: Fit, layer: Layer, faults: dict[str, str]
    ) -> tuple[int, Route | Declined]:
        """The cheapest rung that the layer, the site and the call all allow, and its route."""
        detours: list[str] = []
        for rung, route in enumerate(self._ladder):
            fault = Detour.GUARD if rung < layer.rung else faults.get(route.name)
            if detour := self._detour(site, call, fit, route, detours) or fault:
                detours.append(str(detour))
            elif refusal := self.engine.refusal(route, call, fit):
                if refusal != SLOWER:  # or else the cause is whatever kept the call from a faster rung
                    detours.append(refusal)
                break
            elif route.tolerance:
                return rung, self._sparse_route(site, route)
            else:
                # The reason for a raised precision, or else for dense attention.
                return rung, Route(route.precision, site.k_range, detour=detours[-1] if detours else None)
        # A call that was to be more exact than the settings must not fall to another 8-bit kernel.
        exact = layer.rung > 0 or site.least != LADDER[0] or Detour.WARM_UP in detours
        return len(self._ladder), Declined(detours[-1], exact)

    def _detour(self, site: Site, call: Call, fit: Fit, route: Route, earlier: list[str]) -> str | None:
        """What the settings, the profile or the call's form have against a rung."""
        if route.tolerance and (refusal := self.engine.refusal(route, call, fit)):
            return refusal
        if LADDER.index(route.precision) < LADDER.index(site.least):
            return Detour.PROFILE
        if not route.tolerance:
            return Detour.WARM_UP if Detour.WARM_UP in earlier and route.precision != PRECISIONS[-1] else None
        if is_capturing():  # every replay would make the same draw, so the errors of the steps would add up
            return Detour.GRAPH
        return site.dense or (Detour.DENSE_BLOCK if site.block in self.settings.dense_blocks else None)

    def _sparse_route(self, site: Site, rung: Route) -> Route:
        """Nothing of the prompt goes into the seed: CFG would multiply any difference between its two draws."""
        tolerance, step = rung.tolerance * self._tolerance(site), self._first_step + site.step
        seed, text_last = self._layer_seed(site), self.settings.text_last
        return Route(rung.precision, tolerance=tolerance, seed=seed, step=step, text_last=text_last)

    def _tolerance(self, site: Site) -> float:
        return tolerance_at(self.settings.tolerance, *site.span)

    def _layer_seed(self, site: Site) -> int:
        name, turn = site.layer
        return hash((self._seed, site.block or 0, zlib.crc32(name.encode()), turn)) % 2**63  # a str's hash is salted

    def _run(self, site: Site, call: Call, fit: Fit) -> Tensor | Declined:
        """Moves up the ladder until a route runs and its result passes."""
        layer = self._guard.layer(site, call)
        faults: dict[str, str] = {}  # by route, of this call alone
        while True:
            rung, route = self._climb(site, call, fit, layer, faults)
            if isinstance(route, Declined):
                return route
            try:
                if (result := self._attempt(site, call, fit, layer, rung, route)) is not None:
                    return result
            except KernelUnavailable as error:  # true of every call that needs this variant
                fit.refusals[route.name] = str(error)
            except AttentionError as error:
                faults[route.name] = str(error)
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise
                faults[route.name] = Detour.MEMORY

    def _attempt(
        self, site: Site, call: Call, fit: Fit, layer: Layer, rung: int, route: Route
    ) -> Tensor | Declined | None:
        """Measures the call when it is due. None if the guard rejects the result, and has moved the layer."""
        result, density = self.engine.run(route, call)
        if self._guard.is_due(layer, site.step, rung, route) and not is_capturing():
            # A result that replaces a rejected one is measured on the same rows.
            reading = Probe(call, self._layer_seed(site) + layer.probes).read(result, density)
            if not self._guard.passes(reading, route.tolerance and self._tolerance(site)):
                del result
                if not math.isfinite(reading.worst) and not all(t.isfinite().all() for t in call[:3]):
                    return SPOILED_INPUTS
                layer.rung = rung + 1
                safer = self._climb(site, call, fit, layer, {})[1]
                self.tally.moved(Move(site, safer.name if isinstance(safer, Route) else STOCK, reading.worst))
                return None
            layer.probes += 1
            layer.approve(site.step, rung, route)
            self.tally.passed(reading)
        if density is not None:
            self.tally.drawn(density.device).add_(density.mean())
        self.tally.ran(route, call.shape, fit.kernel, site.k_range)
        return result
