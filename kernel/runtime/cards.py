"""A GPU as the kernel sees it: whether it can run, with which tuning, and the variants loaded on it."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import torch

from ..contract.checks import check_target
from ..contract.errors import KernelUnavailable
from ..contract.structs import STATISTICS_THREADS, SURVEY_THREADS
from ..contract.tiles import SHARED_KIB, Room, Tiles, choose_tiles, target_for
from ..jit.cache import cache_directory, compile_cached
from ..jit.driver import Context, Function, driver_version, load_module
from ..jit.errors import JitError
from ..jit.nvrtc import find_nvrtc
from .stages import SPARSE_STAGES
from .variants import Unit, Variant, architecture, sources

Kernels = dict[str, Function]  # by the name of their stage


@contextmanager
def _unavailable_on_jit_error() -> Iterator[None]:
    try:
        yield
    except JitError as error:
        raise KernelUnavailable(str(error)) from error


class Card:
    def __init__(self, index: int) -> None:
        properties = torch.cuda.get_device_properties(index)
        self.device = torch.device("cuda", index)
        self.name: str = properties.name
        self.capability: int = 10 * properties.major + properties.minor
        self.multiprocessors: int = properties.multi_processor_count
        target = target_for(self.capability)
        if target is None:
            raise KernelUnavailable(
                f"{self.name} has compute capability {properties.major}.{properties.minor}; "
                "INT8 attention needs 7.5 (RTX 20) or later"
            )
        self.target = target
        with _unavailable_on_jit_error():
            self._nvrtc = find_nvrtc()
            self.context = Context(index)
        self.lock = threading.RLock()
        self._loaded: dict[Variant, Kernels] = {}

    def tiles(self, target: str | None, head_dim: int, precision: str, room: Room = Room.NONE) -> Tiles:
        tiles = choose_tiles(target or self.target, head_dim, precision, room)
        if (tiles.wgmma and self.capability != 90) or tiles.shared_bytes > 1024 * SHARED_KIB[self.target]:
            raise KernelUnavailable(f"target is {target!r}, which {self.name} ({self.target}) cannot run", "target")
        return tiles

    def load(self, variant: Variant) -> Kernels:
        with self.lock, _unavailable_on_jit_error():
            if variant not in self._loaded:
                self._loaded[variant] = self._build(variant)
            return self._loaded[variant]

    def _build(self, variant: Variant) -> Kernels:
        tiles, nvrtc = variant.tiles, self._nvrtc
        chosen = architecture(
            None if tiles.target == self.target else tiles.target, self.capability, nvrtc.capabilities
        )
        if chosen is None:
            raise JitError(f"NVRTC {nvrtc.version[0]}.{nvrtc.version[1]} cannot compile for {self.name}; update torch")

        def image(unit: Unit) -> bytes:
            return compile_cached(nvrtc, unit.source, sources(), chosen, unit.options)

        units = [variant.quantize, variant.attend, *([variant.choose] if variant.sparse else [])]
        with ThreadPoolExecutor(len(units)) as pool:
            images = list(pool.map(image, units))
        with self.context:
            quantize, attend, *choose = map(load_module, images)
            kernels = {
                "statistics": Function(quantize, "int8_attention_statistics", STATISTICS_THREADS),
                "quantize": Function(quantize, "int8_attention_quantize", tiles.block_n, starts_early=tiles.wgmma),
                "attention": Function(attend, "int8_attention_main", tiles.threads, tiles.shared_bytes, tiles.wgmma),
            }
            for module in choose:
                kernels |= {name: Function(module, f"int8_attention_{name}", SURVEY_THREADS) for name in SPARSE_STAGES}
        return kernels


_cards: dict[int, Card] = {}


def card_of(device: torch.device | str) -> Card:
    """Raises KernelUnavailable where the kernel cannot run."""
    device = torch.device(device)
    if device.type != "cuda":
        raise KernelUnavailable(f"the tensors are on {device}; INT8 attention needs an NVIDIA GPU, RTX 20 or later")
    if torch.version.hip:
        raise KernelUnavailable("this is a ROCm build of torch; INT8 attention needs an NVIDIA GPU, RTX 20 or later")
    if not torch.cuda.is_available():
        raise KernelUnavailable("torch finds no CUDA device; check the NVIDIA driver and that torch is a CUDA build")
    index = torch.cuda.current_device() if device.index is None else device.index
    return _cards.get(index) or _cards.setdefault(index, Card(index))


def kernel_name(device: torch.device | str, target: str | None = None, head_dim: int = 128) -> str:
    """The main loop that runs on `device`, such as "sm_89 mma.sync". Raises KernelUnavailable if none does."""
    check_target(target)
    return card_of(device).tiles(target, head_dim, "fast").name


def environment() -> dict[str, str]:
    """The NVRTC, driver and cache in use, or what is wrong with each."""
    found = {"cache": str(cache_directory())}
    try:
        nvrtc = find_nvrtc()
        found["nvrtc"] = f"{nvrtc.version[0]}.{nvrtc.version[1]} at {nvrtc.path}"
    except JitError as error:
        found["nvrtc"] = str(error)
    try:
        found["driver"] = "supports CUDA {}.{}".format(*driver_version())
    except JitError as error:
        found["driver"] = str(error)
    return found
