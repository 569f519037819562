import numpy as np

from int8_attention.nodes.calibration.findings import MAX_LEVELS, SCALES, Findings, decide
from int8_attention.nodes.schedules.profile import ModelId, Profile


def even(error, gain=0.0):
    figures = np.empty((2, len(SCALES), 2, 2))
    figures[...] = error, gain
    return figures


def test_calibration_takes_a_scale_only_if_held_out_rows_agree():
    figures = even(0.02)
    errors = figures[..., 0]
    errors[0, 2] = (0.01, 0.0199)
    assert decide(figures, 0.03) == (1.0, "fast")
    errors[0, 2] = (0.01, 0.012)
    assert decide(figures, 0.03) == (SCALES[2], "fast")
    errors[1, 0] = 0.005
    assert decide(figures, 0.011) == (1.0, "accurate")
    assert decide(figures, 0.001) == (1.0, "stock")


def test_no_scale_is_taken_that_lowers_the_error_by_adding_bias():
    figures = even(0.02, gain=0.001)
    figures[0, 3] = 0.01, 0.002
    assert decide(figures, 0.03) == (1.0, "fast")
    assert decide(figures, 0.015) == (1.0, "stock")
    figures[0, 1] = 0.015, 0.001
    assert decide(figures, 0.03) == (SCALES[1], "fast")


def test_any_number_of_noise_levels_gives_a_profile_that_loads():
    findings = Findings(ModelId("Flux", 2, 256), blocks=2)
    for level in range(1, 3001):
        findings.record(level / 3000, 0, even(0.02, 0.001))
    profile = Profile.from_json(findings.profile(0.03).to_json())
    assert (len(profile.levels), profile.levels[0].sigma, profile.levels[-1].sigma) == (MAX_LEVELS, 1, 1 / 3000)
    assert (profile.levels[0].errors, profile.levels[0].gains) == ((0.02, None), (0.001, None))
