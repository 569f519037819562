import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.gpu
@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer on PATH")
@pytest.mark.parametrize("tool", ["memcheck", "racecheck"])
@pytest.mark.parametrize("target", ["native", "sm_89", "sm_75"])
def test_no_bad_access_and_no_race(tool, target):
    command = ["compute-sanitizer", f"--tool={tool}", "--kernel-name=kns=int8_attention", "--error-exitcode=1"]
    command += [sys.executable, Path(__file__).with_name("sanitized_calls.py"), tool, target]
    environment = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    done = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert done.returncode == 0 and "all calls made" in done.stdout, done.stdout[:4000] + done.stderr[-2000:]
    assert " 0 errors" in done.stdout or "(0 errors, 0 warnings)" in done.stdout, done.stdout[:4000]
