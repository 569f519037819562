"""Compiled images on disk. Whatever goes wrong with the folder or a file costs a recompile and nothing else."""

from __future__ import annotations

import contextlib
import hashlib
import sys
import tempfile
import uuid
from collections.abc import Mapping, Sequence
from pathlib import Path

from .nvrtc import Nvrtc

_DIGEST_BYTES = hashlib.sha256().digest_size
_chosen: Path | None = None


def set_cache_directory(path: str | Path) -> None:
    """Keep compiled kernels in `path` from now on. The folder is made when it is first needed."""
    global _chosen
    _chosen = Path(path).expanduser()


def cache_directory() -> Path:
    """Where compiled kernels are kept."""
    if _chosen is not None:
        return _chosen
    try:
        return Path.home() / ("AppData/Local" if sys.platform == "win32" else ".cache") / "int8-attention"
    except RuntimeError:  # an account without a home
        return Path(tempfile.gettempdir()) / "int8-attention"


def compile_cached(
    nvrtc: Nvrtc, name: str, sources: Mapping[str, str], architecture: str, options: Sequence[str]
) -> bytes:
    """The image of `nvrtc.compile`, from disk if it is there and whole."""
    key = hashlib.sha256(repr((nvrtc.version, name, sorted(sources.items()), architecture, options)).encode()).digest()
    path = cache_directory() / f"{architecture}-{key.hex()[:24]}.bin"
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        if stored[:_DIGEST_BYTES] == _seal(key, stored[_DIGEST_BYTES:]):
            return stored[_DIGEST_BYTES:]
    image = nvrtc.compile(name, sources, architecture, options).image
    write_whole(path, _seal(key, image) + image)
    return image


def _seal(key: bytes, image: bytes) -> bytes:
    return hashlib.sha256(key + image).digest()


def write_whole(path: Path, content: bytes) -> None:
    # No lock: writers of one key write the same bytes, and Windows refuses the rename while a reader has the file open.
    partial = path.with_suffix(f".{uuid.uuid4().hex[:12]}.tmp")
    try:
        with contextlib.suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            partial.write_bytes(content)
            partial.replace(path)
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()
