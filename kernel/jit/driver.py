"""The CUDA driver: modules in the context that torch uses, and launches with little host time."""

from __future__ import annotations

import ctypes
import struct
import sys
from collections.abc import Sequence
from functools import cache

import torch

from .errors import JitError

_OUT_OF_MEMORY = 2
_MAX_DYNAMIC_SHARED_BYTES = 8
# A CUlaunchAttribute that allows programmatic stream serialization.
_START_EARLY = (ctypes.c_int * 18)(6, 0, 1)


@cache
def _library() -> ctypes.CDLL:
    name = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"
    try:
        return ctypes.CDLL(name)
    except OSError as error:
        raise JitError(f"the NVIDIA driver ({name}) did not load: {error}; install or update it") from error


def _fail(function: str, status: int) -> None:
    text = ctypes.c_char_p()
    _library().cuGetErrorString(status, ctypes.byref(text))
    message = f"{function} failed with CUDA error {status}: {(text.value or b'unknown').decode()}"
    # Hosts know torch's error, and answer it by freeing memory.
    raise torch.cuda.OutOfMemoryError(message) if status == _OUT_OF_MEMORY else JitError(message)


def _call(function: str, *arguments: object) -> None:
    if status := getattr(_library(), function)(*arguments):
        _fail(function, status)


def driver_version() -> tuple[int, int]:
    """The newest CUDA version that the driver supports."""
    version = ctypes.c_int()
    _call("cuDriverGetVersion", ctypes.byref(version))
    return version.value // 1000, version.value % 1000 // 10


class Context:
    """A device's primary context, which torch uses. Inside `with` it is current, whatever torch's device is."""

    def __init__(self, index: int) -> None:
        device, self.handle = ctypes.c_int(), ctypes.c_void_p()
        _call("cuInit", 0)
        _call("cuDeviceGet", ctypes.byref(device), index)
        _call("cuDevicePrimaryCtxRetain", ctypes.byref(self.handle), device)

    def __enter__(self) -> None:
        _call("cuCtxPushCurrent_v2", self.handle)

    def __exit__(self, *_: object) -> None:
        _call("cuCtxPopCurrent_v2", ctypes.byref(ctypes.c_void_p()))


def load_module(image: bytes) -> ctypes.c_void_p:
    """Load a cubin or PTX into the current context, for the life of the process."""
    module = ctypes.c_void_p()
    _call("cuModuleLoadData", ctypes.byref(module), image)
    return module


class Function:
    """A kernel of a module in the current context.

    One that `starts_early` may begin while the kernel before it ends, and must wait for that one's results itself.
    """

    def __init__(
        self, module: ctypes.c_void_p, name: str, threads: int, shared_bytes: int = 0, starts_early: bool = False
    ) -> None:
        self.handle, self.threads, self.shared_bytes = ctypes.c_void_p(), threads, shared_bytes
        self.starts_early = starts_early
        _call("cuModuleGetFunction", ctypes.byref(self.handle), module, name.encode())
        _call("cuFuncSetAttribute", self.handle, _MAX_DYNAMIC_SHARED_BYTES, shared_bytes)


class Launches:
    """Launches on one stream with all their arguments packed, to be repeated by one thread.

    Each kernel takes two structs: `shared`, which the caller may rewrite between runs, and one of its own.
    """

    def __init__(
        self, context: Context, stream: int, shared_bytes: int, steps: Sequence[tuple[Function, int, bytes]]
    ) -> None:
        """`steps` are (function, blocks, own struct)."""
        self.shared = ctypes.create_string_buffer(shared_bytes)
        self._context, self._current = context, ctypes.c_void_p()
        self._current_address = ctypes.byref(self._current)
        self._get_current, self._launch = _library().cuCtxGetCurrent, _library().cuLaunchKernelEx
        self._own = [ctypes.create_string_buffer(own) for _, _, own in steps]
        self._steps = []
        for (function, blocks, _), own in zip(steps, self._own, strict=True):
            grid_and_block = (blocks, 1, 1, function.threads, 1, 1, function.shared_bytes)
            attributes = (ctypes.addressof(_START_EARLY), int(function.starts_early))
            config = struct.pack("7IPPI4x", *grid_and_block, stream, *attributes)
            parameters = struct.pack("PP", ctypes.addressof(self.shared), ctypes.addressof(own))
            self._steps.append((config, function.handle, parameters))

    def run(self, which: slice = slice(None)) -> None:
        self._get_current(self._current_address)
        if self._current.value != self._context.handle.value:
            with self._context:
                return self.run(which)
        for config, function, parameters in self._steps[which]:
            if status := self._launch(config, function, parameters, None):
                _fail("cuLaunchKernelEx", status)
