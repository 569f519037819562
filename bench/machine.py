"""The card and the versions that a measurement or a bug report belongs to."""

import platform
import re
import sys
from pathlib import Path
from types import ModuleType

import torch

PACKAGES = ("comfy_kitchen", "sageattention", "flash_attn_3", "fa3_fwd", "triton")


def describe_machine(device: torch.device, kernel: ModuleType) -> dict[str, str]:
    """Holds no path, so that results can be shared."""
    if device.type != "cuda" or not torch.cuda.is_available():
        return {"card": "no GPU", **versions()}
    return {"card": describe_card(device), "driver": kernel.environment()["driver"], **versions()}


def versions() -> dict[str, str]:
    facts = {
        "int8-attention": _own_version(),
        "torch": str(torch.__version__),
        "CUDA": torch.version.cuda or "none",
        "Python": platform.python_version(),
        "system": f"{platform.system()} {platform.machine()}",
    }
    return facts | {name: version for name in PACKAGES if (version := _installed_version(name))}


def describe_card(device: torch.device) -> str:
    card = torch.cuda.get_device_properties(device)
    return f"{card.name}, sm_{card.major}{card.minor}, {card.total_memory / 2**30:.0f} GiB"


def _own_version() -> str:
    project = Path(__file__).resolve().parents[1] / "pyproject.toml"
    if project.is_file() and (match := re.search(r'^version = "(.+)"', project.read_text("utf-8"), re.MULTILINE)):
        return match[1]
    return _installed_version("int8_attention") or "unknown"


def _installed_version(name: str) -> str | None:
    """Read from the name of pip's record, which needs no import of the package."""
    records = (record for folder in sys.path for record in Path(folder).glob(f"{name}-*.dist-info"))
    return next((record.stem.partition("-")[2] for record in records), None)
