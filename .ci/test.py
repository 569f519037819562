"""Set up, then run the tests. Arguments go to pytest."""

import os
import re
import subprocess
import sys
from pathlib import Path

from environment import FOLDER, PYTHON, ROOT, TORCH_INDEX, create, install


def install_comfyui_requirements() -> None:
    """The tests that use ComfyUI run it in this environment. Without a ComfyUI they skip."""
    find = "from host import comfyui; print(comfyui.find() or '')"
    folder = subprocess.check_output([PYTHON, "-X", "utf8", "-c", find], cwd=ROOT / "tests", encoding="utf-8").strip()
    if not folder:
        return
    lines = (Path(folder) / "requirements.txt").read_text(encoding="utf-8").splitlines()
    wanted = FOLDER / "comfyui-requirements.txt"
    others = (line for line in lines if not re.match(r"torch(vision|audio)?\b", line))
    wanted.write_text("\n".join(others), encoding="utf-8")
    # Torchaudio is no longer released with each torch, and its own requirements would replace ours.
    install("--no-deps", "torchaudio", *TORCH_INDEX)
    install("--requirement", wanted)
    # The browser tests also run on a newer front end than ComfyUI pins, which they look for here.
    newer = FOLDER / "frontend-1.62.3"
    if not newer.exists():
        install("--no-deps", "--target", newer, "comfyui-frontend-package==1.62.3")


def second_nvrtc() -> dict[str, str]:
    """Torch brings NVRTC 13. The compile tests also use 12.8, from the library that NVRTC_12_PATH names."""
    if sys.platform != "linux" or "NVRTC_12_PATH" in os.environ:
        return {}
    folder = FOLDER / "nvrtc-12.8"
    library = folder / "nvidia" / "cuda_nvrtc" / "lib" / "libnvrtc.so.12"
    if not library.exists():
        install("--no-deps", "--upgrade", "--target", folder, "nvidia-cuda-nvrtc-cu12==12.8.93")
    return {"NVRTC_12_PATH": str(library)}


os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or every process that the tests start compiles torch again
create()
install("torchvision==0.29.1", *TORCH_INDEX)
install("--requirement", ROOT / ".ci" / "requirements.txt")
install_comfyui_requirements()
sys.exit(subprocess.call([PYTHON, "-m", "pytest", *sys.argv[1:]], cwd=ROOT, env=os.environ | second_nvrtc()))
