"""The NVRTC that came with torch."""

from __future__ import annotations

import contextlib
import ctypes
import sys
import threading
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import torch

from .errors import JitError


@dataclass(frozen=True)
class Compiled:
    image: bytes  # a cubin, or PTX for a compute_* architecture
    log: str


class Nvrtc:
    def __init__(self, path: str | Path) -> None:
        self.path = str(path)
        self._library = ctypes.CDLL(self.path)
        if sys.platform == "win32" and not Path(path).is_absolute():
            file = ctypes.create_unicode_buffer(2**15)
            ctypes.windll.kernel32.GetModuleFileNameW(ctypes.c_void_p(self._library._handle), file, len(file))
            self.path = file.value
        # NVRTC opens its builtins by bare name, which only works once they are loaded.
        for builtins in builtins_beside(Path(self.path)):
            ctypes.CDLL(str(builtins))
        # On Windows a process outlives a crash in NVRTC, and any other thread that is in there then waits for ever.
        self._turn = threading.Lock() if sys.platform == "win32" else contextlib.nullcontext()
        self._crash: OSError | None = None
        self._library.nvrtcGetErrorString.restype = ctypes.c_char_p
        major, minor, count = ctypes.c_int(), ctypes.c_int(), ctypes.c_int()
        self._call("nvrtcVersion", ctypes.byref(major), ctypes.byref(minor))
        self._call("nvrtcGetNumSupportedArchs", ctypes.byref(count))
        capabilities = (ctypes.c_int * count.value)()
        self._call("nvrtcGetSupportedArchs", capabilities)
        self.version = (major.value, minor.value)
        self.capabilities = tuple(capabilities)

    def compile(self, name: str, sources: Mapping[str, str], architecture: str, options: Sequence[str]) -> Compiled:
        """Compile `sources[name]`, which may include the other sources."""
        with self._turn:
            if self._crash is None:
                try:
                    return self._compile(name, sources, architecture, options)
                except OSError as crash:
                    self._crash = crash
        advice = "update the NVIDIA driver and start again"
        raise JitError(f"NVRTC at {self.path} crashed ({self._crash}); {advice}") from self._crash

    def _compile(self, name: str, sources: Mapping[str, str], architecture: str, options: Sequence[str]) -> Compiled:
        program = ctypes.c_void_p()
        texts, names = _strings(sources.values()), _strings(sources)
        self._call(
            "nvrtcCreateProgram", ctypes.byref(program), sources[name].encode(), name.encode(), len(names), texts, names
        )
        arguments = _strings([f"--gpu-architecture={architecture}", *options])
        # Outside the `try`, since a program that crashed cannot be destroyed.
        failed = self._library.nvrtcCompileProgram(program, len(arguments), arguments)
        try:
            log = self._read(program, "ProgramLog").rstrip(b"\0").decode(errors="replace")
            if failed:
                raise JitError(f"NVRTC at {self.path} could not compile {name} for {architecture}:\n{log}")
            return Compiled(self._read(program, "PTX" if architecture.startswith("compute_") else "CUBIN"), log)
        finally:
            self._library.nvrtcDestroyProgram(ctypes.byref(program))

    def _read(self, program: ctypes.c_void_p, what: str) -> bytes:
        size = ctypes.c_size_t()
        self._call(f"nvrtcGet{what}Size", program, ctypes.byref(size))
        buffer = ctypes.create_string_buffer(size.value)
        self._call(f"nvrtcGet{what}", program, buffer)
        return buffer.raw

    def _call(self, function: str, *arguments: object) -> None:
        if status := getattr(self._library, function)(*arguments):
            raise JitError(f"{function} failed: {self._library.nvrtcGetErrorString(status).decode()}")


def builtins_beside(library: Path) -> list[Path]:
    if not library.is_absolute():
        return []
    major = library.name.removeprefix("nvrtc64_")[:2] if library.suffix == ".dll" else library.suffix[1:]
    patterns = (f"nvrtc-builtins64_{major}*.dll", f"libnvrtc-builtins.so.{major}.*")
    return [path for pattern in patterns for path in sorted(library.parent.glob(pattern))]


def candidates(torch_folder: Path, cuda_major: int, windows: bool) -> list[str]:
    """Where to look, best first: torch's own folder, NVIDIA's wheels beside it, then the bare name.

    Linux looks for that on the library path. Windows looks beside Python and in the folders that torch has added,
    such as conda's, and never on PATH.
    """
    name = f"nvrtc64_{cuda_major}0_0.dll" if windows else f"libnvrtc.so.{cuda_major}"
    wheels = [torch_folder.parent / "nvidia" / package for package in (f"cu{cuda_major}", "cuda_nvrtc")]
    folders = [torch_folder / "lib", *(wheel / below for wheel in wheels for below in ("lib", "bin", "bin/x86_64"))]
    return [*(str(folder / name) for folder in folders if (folder / name).is_file()), name]


@cache
def find_nvrtc() -> Nvrtc:
    if torch.version.cuda is None:
        raise JitError(f"torch {torch.__version__} is not a CUDA build, so it has no NVRTC; install a CUDA build")
    failures = []
    major = int(torch.version.cuda.split(".")[0])
    if major < 12:
        raise JitError(
            f"torch {torch.__version__} is built for CUDA {torch.version.cuda}; install a build for 12 or later"
        )
    for path in candidates(Path(torch.__file__).resolve().parent, major, sys.platform == "win32"):
        try:
            return Nvrtc(path)
        except (OSError, AttributeError) as error:
            failures.append(f"{path}: {error}")
    raise JitError(f"NVRTC, which comes with torch, did not load ({'; '.join(failures)}); reinstall torch")


def _strings(texts: Iterable[str]) -> ctypes.Array[ctypes.c_char_p]:
    encoded = [text.encode() for text in texts]
    return (ctypes.c_char_p * len(encoded))(*encoded)
