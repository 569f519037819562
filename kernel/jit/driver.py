"""The CUDA driver: modules in the context that torch uses, and launches with little host time."""

from __future__ import annotations

import ctypes
import struct
import sys
from functools import cache

import torch

from .errors import JitError

_OUT_OF_MEMORY = 2
_MAX_DYNAMIC_SHARED_BYTES = 8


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
    """A device's primary context. Inside `with`, it is current in the calling thread, whatever torch's device is."""

    def __init__(self, index: int) -> None:
        device, self._handle = ctypes.c_int(), ctypes.c_void_p()
        _call("cuInit", 0)
        _call("cuDeviceGet", ctypes.byref(device), index)
        _call("cuDevicePrimaryCtxRetain", ctypes.byref(self._handle), device)
        self._push, self._pop = _library().cuCtxPushCurrent_v2, _library().cuCtxPopCurrent_v2
        self._popped = ctypes.byref(ctypes.c_void_p())

    def __enter__(self) -> None:
        if status := self._push(self._handle):
            _fail("cuCtxPushCurrent", status)

    def __exit__(self, *_: object) -> None:
        self._pop(self._popped)


class Function:
    """A kernel with its block size. Make and launch it inside its context."""

    def __init__(self, module: ctypes.c_void_p, name: str, threads: int, shared_bytes: int = 0) -> None:
        self._handle, self._threads, self._shared_bytes = ctypes.c_void_p(), threads, shared_bytes
        self._launch = _library().cuLaunchKernel
        _call("cuModuleGetFunction", ctypes.byref(self._handle), module, name.encode())
        _call("cuFuncSetAttribute", self._handle, _MAX_DYNAMIC_SHARED_BYTES, shared_bytes)

    def launch(self, blocks: int, stream: int, parameters: bytes) -> None:
        """`parameters` comes from `addresses`."""
        status = self._launch(
            self._handle, blocks, 1, 1, self._threads, 1, 1, self._shared_bytes, ctypes.c_void_p(stream), parameters, None
        )
        if status:
            _fail("cuLaunchKernel", status)


def load_module(image: bytes) -> ctypes.c_void_p:
    """Load a cubin or PTX into the current context, for the life of the process."""
    module = ctypes.c_void_p()
    _call("cuModuleLoadData", ctypes.byref(module), image)
    return module


class Parameter:
    """A kernel parameter's bytes at a fixed address. The driver copies them during a launch."""

    def __init__(self, content: bytes) -> None:
        self._buffer = (ctypes.c_char * len(content)).from_buffer_copy(content)
        self.address = ctypes.addressof(self._buffer)


def addresses(first: Parameter, second: Parameter) -> bytes:
    return struct.pack("PP", first.address, second.address)
