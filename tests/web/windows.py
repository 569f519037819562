"""The pairings of front end and node renderer that a test runs in."""

import pytest

# Enough for what does not depend on the pairing. First, since pytest shares a window by its place in the list.
ONE_OF_EACH = ["pinned-canvas", "newer-vue"]
WINDOWS = [*ONE_OF_EACH, "pinned-vue", "newer-canvas"]
in_one_window = pytest.mark.parametrize("window", ONE_OF_EACH[:1], indirect=True)
in_two_windows = pytest.mark.parametrize("window", ONE_OF_EACH, indirect=True)
