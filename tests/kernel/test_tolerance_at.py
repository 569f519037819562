from itertools import pairwise

import pytest

from int8_attention.kernel import TOLERANCES, AttentionError, tolerance_at


def run(name, steps):
    return [tolerance_at(name, step / steps, (step + 1) / steps) for step in range(steps)]


@pytest.mark.parametrize("steps", [1, 4, 20, 1000])
@pytest.mark.parametrize("name", TOLERANCES)
def test_a_preset_loosens_from_step_to_step_and_stays_a_valid_tolerance(name, steps):
    assert all(early < late for early, late in pairwise([0, *run(name, steps), 1]))


@pytest.mark.parametrize("name", TOLERANCES)
def test_halfway_a_wider_step_is_held_tighter(name):
    assert tolerance_at(name, 0.25, 0.75) < tolerance_at(name, 0.475, 0.525)


def test_the_presets_start_closer_together_than_they_end():
    gaps = [loose / tight for tight, loose in zip(run("balanced", 20), run("aggressive", 20), strict=True)]
    assert 1 < gaps[0] < 2 < gaps[-1]


@pytest.mark.parametrize("tolerance", [0, 0.055, 1])
def test_ones_own_tolerance_starts_tight_and_is_never_loosened(tolerance):
    graded = run(tolerance, 20)
    assert max(graded) == tolerance and graded[0] <= tolerance / 3


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (("quick", 0, 1), "name is 'quick'"),
        ((2.0, 0, 1), "name is 2.0"),
        (("balanced", -0.1, 1), "start is -0.1"),
        (("balanced", 0, float("nan")), "end is nan"),
        (("balanced", 0.6, 0.5), "must not be after end"),
    ],
)
def test_bad_input_is_named(arguments, cause):
    with pytest.raises(AttentionError, match=cause):
        tolerance_at(*arguments)
