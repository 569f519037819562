"""`int8-attention doctor`: can the kernel run here, and if not, what to do."""

import re
import uuid
from collections.abc import Iterator
from pathlib import Path

import torch

from .. import kernel
from .contenders import describe
from .machine import describe_card, versions

PROJECT = Path(__file__).resolve().parents[1] / "pyproject.toml"
OTHER_VARIANTS = ("sparsity", "float32")

Finding = tuple[str, str, bool]  # What was looked at, what was found, and whether that is good.


def run() -> int:
    """Print the findings. The exit code is 0 if the kernel works on every GPU."""
    healthy = True
    for name, found, good in _findings():
        print(f"{name + ':':<22}{'' if good else 'FAIL: '}{found}", flush=True)
        healthy &= good
    print("The kernel works on this machine." if healthy else "Where the kernel fails, the nodes use stock attention.")
    return int(not healthy)


def tracker() -> str:
    """Where reports go. An installed wheel has no pyproject.toml."""
    match = PROJECT.is_file() and re.search(r'^Repository *= *"(.+?)"', PROJECT.read_text("utf-8"), re.MULTILINE)
    return f"the issue tracker of {match[1] if match else 'the repository that you installed this from'}"


def check_other_variant(name: str, device: torch.device, dtype: torch.dtype) -> None:
    """A variant checks itself at its first call, and raises KernelUnavailable if it fails."""
    q = torch.randn(1, 2, 1024, 128, dtype=torch.float32 if name == "float32" else dtype, device=device)
    (kernel.sparse_attention if name == "sparsity" else kernel.attention)(q, q, q)


def _findings() -> Iterator[Finding]:
    for name, value in (versions() | kernel.environment()).items():
        yield name, value, True
    yield "cache access", _cache_access(kernel.cache_directory()), True
    if not torch.cuda.is_available():
        yield from _check(torch.device("cuda"))
        return
    for index in range(torch.cuda.device_count()):
        device = torch.device("cuda", index)
        yield f"GPU {index}", describe_card(device), True
        yield from _check(device)


def _check(device: torch.device) -> Iterator[Finding]:
    try:
        yield "kernel", kernel.kernel_name(device), True
    except kernel.KernelUnavailable as reason:
        yield "kernel", str(reason), False
        return
    advice = f"Update the NVIDIA driver; if it still fails, send this output to {tracker()}."
    for variant in (*kernel.PRECISIONS, *OTHER_VARIANTS):
        name = f"self-check {variant}"
        try:
            if variant in OTHER_VARIANTS:
                check_other_variant(variant, device, torch.float16)
                yield name, "PASS", True
            else:
                yield name, f"PASS, {kernel.self_check(device, variant):.2%} error", True
        except kernel.KernelUnavailable as reason:
            yield name, str(reason), False
        except torch.OutOfMemoryError:
            yield name, "The GPU is out of memory. Close the programs that use it and try again.", False
        except RuntimeError as error:
            yield name, f"{describe(error)}. {advice}", False


def _cache_access(folder: Path) -> str:
    # Not through tempfile, which on Windows takes a refusal for a name in use, and tries billions of others.
    probe = folder / f"{uuid.uuid4().hex}.tmp"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        probe.touch()
        probe.unlink()
        return "writable"
    except OSError as error:
        return f"not writable ({error.strerror}), so every start compiles again. Fix that folder's permissions."
