import numpy as np

from int8_attention.nodes.schedules.calibration import SCALES, decide


def test_calibration_takes_a_scale_only_if_held_out_rows_agree():
    errors = np.full((2, len(SCALES), 2), 0.02)
    errors[0, 2] = (0.01, 0.0199)
    assert decide(errors, 0.03) == (1.0, "fast")
    errors[0, 2] = (0.01, 0.012)
    assert decide(errors, 0.03) == (SCALES[2], "fast")
    errors[1, 0] = 0.005
    assert decide(errors, 0.011) == (1.0, "accurate")
    assert decide(errors, 0.001) == (1.0, "stock")
