import shutil
import subprocess
import sys

import pytest
from checkout import ROOT


@pytest.mark.skipif(sys.platform != "linux", reason="the check runs on Linux")
def test_without_wine_it_says_that_it_was_skipped(tmp_path):
    (tmp_path / "dirname").symlink_to(shutil.which("dirname"))
    printed = subprocess.check_output([shutil.which("bash"), ROOT / ".ci" / "windows"], env={"PATH": tmp_path})
    assert printed.startswith(b"The Windows check was SKIPPED: wine is not installed") and b"passed" not in printed
