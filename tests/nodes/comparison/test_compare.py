import math

import numpy as np
import pytest
import torch

from int8_attention.nodes.comparison.compare import compare
from int8_attention.nodes.comparison.visibility import Visibility


def noise(*shape, seed=0):
    return torch.rand(shape, generator=torch.Generator().manual_seed(seed))


def latent(samples):
    return {"samples": samples}


def ssim_by_definition(a, b):
    """Wang et al. (2004), one window at a time, in float64."""
    line = np.exp(-((np.arange(11) - 5) ** 2) / 4.5)
    weights = np.outer(line, line) / line.sum() ** 2
    scores = []
    for row, column, channel in np.ndindex(a.shape[0] - 10, a.shape[1] - 10, a.shape[2]):
        x, y = (image[row : row + 11, column : column + 11, channel].double().numpy() for image in (a, b))
        mx, my = (weights * x).sum(), (weights * y).sum()
        (vx, cxy), (_, vy) = np.cov(x.ravel(), y.ravel(), aweights=weights.ravel(), bias=True)
        scores.append((2 * mx * my + 1e-4) * (2 * cxy + 9e-4) / ((mx**2 + my**2 + 1e-4) * (vx + vy + 9e-4)))
    return np.mean(scores)


def test_known_differences_and_the_picture():
    reference = noise(3, 16, 20, 3) * 0.5
    candidate = reference.clone()
    candidate[1] += 0.03
    result = compare(reference, candidate, amplify=10)
    expected = (0.01, 0.03, 10 * math.log10(3 / 0.03**2))
    assert (result.difference.mean, result.difference.maximum, result.difference.psnr) == pytest.approx(expected, 1e-4)
    left, middle, right = result.picture.chunk(3, dim=2)
    assert torch.equal(left, reference) and torch.equal(middle, candidate)
    assert right.mean(dim=(1, 2, 3)).tolist() == pytest.approx([0, 0.3, 0], abs=1e-5)
    assert result.worst == 1


def test_frames_are_ranked_before_the_difference_is_amplified():
    reference = torch.zeros(5, 12, 12, 3)
    candidate = reference.clone()
    candidate[1] += 0.04
    candidate[3, :4] += 0.45
    assert compare(reference, candidate, amplify=10).worst == 3


@pytest.mark.parametrize(("size", "corner"), [((64, 64), 19), ((256, 256), 0), ((250, 333), -8)])
def test_a_small_blot_outranks_a_faint_change_of_the_whole_frame(size, corner):
    reference = noise(6, *size, 3) * 0.5
    candidate, blot = reference.clone(), slice(corner, corner + 8 or None)
    candidate[1, blot, blot] = 1
    candidate[4] += 4 / 255
    result = compare(reference, candidate, 10)
    own = compare(reference[1:2], candidate[1:2], 10)
    assert result.caption.endswith(f"image 2 of 6, at {own.difference.psnr:.1f} dB.") and own.caption == ""
    assert result.visibility is Visibility.PLAIN


@pytest.mark.parametrize(
    ("psnr", "grade"), [(80, "INVISIBLE"), (50, "INVISIBLE"), (40, "FAINT"), (30, "DETAILS"), (8, "PLAIN")]
)
def test_an_even_difference_is_graded_by_its_size(psnr, grade):
    reference = noise(1, 32, 32, 3) * 0.5
    assert compare(reference, reference + 10 ** (-psnr / 20), 10).visibility is Visibility[grade]


@pytest.mark.parametrize(
    ("shape", "index", "place"),
    [
        ((3, 4, 5, 5), (1,), "batch item 2 of 3"),
        ((1, 4, 3, 5, 5), (0, 0, 2), "latent frame 3 of 3"),
        ((2, 4, 3, 5, 5), (1, 0, 0), "batch item 2 of 2, latent frame 1 of 3"),
    ],
)
def test_the_parts_of_a_latent_have_their_own_names(shape, index, place):
    candidate = noise(*shape)
    candidate[index] += 0.1
    result = compare(latent(noise(*shape)), latent(candidate), 10)
    assert f"most: {place}, at " in result.caption and result.visibility is Visibility.LATENTS


def test_the_panel_says_what_its_figures_mean(comfy):
    reference = noise(1, 16, 16, 3) * 0.5
    small, large = (
        comfy.execute("Int8Compare", reference=reference, candidate=reference + step).ui["int8_compare"][0]
        for step in (7e-5, 0.4)
    )
    assert (small["title"], small["rows"][0][1]) == ("Too small to see", "0.02 of 255")
    assert (large["title"], large["rows"][0][1]) == ("Plainly different", "102.0 of 255")
    assert "as good" in large["meaning"] and "as good" not in small["meaning"] and "6 dB" in large["key"]


def test_ssim_follows_its_definition():
    reference = noise(2, 18, 25, 3)
    candidate = 0.7 * reference + 0.2 * noise(2, 18, 25, 3, seed=1)
    expected = np.mean([ssim_by_definition(a, b) for a, b in zip(reference, candidate, strict=True)])
    assert compare(reference, candidate, 1).ssim == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("shape", [(1, 32, 32, 3), (1, 1, 1, 3), (2, 4, 40, 1), (1, 12, 12, 4)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_identical_images_of_any_size(shape, dtype):
    image = noise(*shape).to(dtype)
    result = compare(image, image.clone(), 10)
    assert (result.difference.maximum, result.difference.psnr, result.ssim) == (0, math.inf, pytest.approx(1))
    assert result.picture.shape == (shape[0], shape[1], 3 * shape[2], 3)


@pytest.mark.parametrize(
    ("shape", "picture"), [((2, 4, 6, 8), (2, 6, 24, 3)), ((1, 16, 5, 6, 8), (5, 6, 24, 3)), ((1, 8, 9), (1, 1, 27, 3))]
)
def test_latents_are_judged_against_the_references_range(shape, picture):
    reference = torch.linspace(-4, 6, math.prod(shape)).view(shape)
    result = compare(latent(reference), latent(reference + 0.1), 10)
    assert (result.difference.mean, result.difference.psnr) == pytest.approx((0.1, 40), 1e-4)
    assert result.ssim is None and result.picture.shape == picture


def test_a_difference_in_a_channel_that_is_not_drawn_still_shows():
    reference = noise(1, 16, 4, 4)
    candidate = reference.clone()
    candidate[0, 9, 2, 3] += 1
    difference = compare(latent(reference), latent(candidate), 10).picture[0, :, 8:, 0]
    assert difference.nonzero().tolist() == [[2, 3]]


@pytest.mark.parametrize(
    ("reference", "candidate", "message"),
    [
        (noise(1, 8, 8, 3), noise(1, 8, 9, 3), "reference is 1x8x8x3 and candidate is 1x8x9x3"),
        (noise(2, 8, 8, 3), noise(1, 8, 8, 3), "sizes differ"),
        (latent(noise(1, 4, 8, 8)), latent(noise(1, 16, 8, 8)), "1x4x8x8 and candidate is 1x16x8x8"),
        (noise(1, 8, 8, 3), latent(noise(1, 8, 8, 3)), "two images or two latents"),
        (noise(0, 8, 8, 3), noise(0, 8, 8, 3), "reference is empty"),
        (noise(1, 2, 2, 3), torch.full((1, 2, 2, 3), math.nan), "candidate has 12 values that are NaN"),
        (noise(1, 1, 1, 1), torch.full((1, 1, 1, 1), math.nan), "candidate has 1 value that is NaN"),
    ],
)
def test_what_cannot_be_compared_is_named(reference, candidate, message):
    with pytest.raises(ValueError, match=message):
        compare(reference, candidate, 10)


def test_the_node_previews_the_frame_that_differs_most(comfy):
    reference = noise(4, 16, 16, 3) * 0.5
    candidate = reference.clone()
    candidate[2] += 0.1
    output = comfy.execute("Int8Compare", reference=reference, candidate=candidate)
    picture, text, mean, maximum, psnr, ssim, seen = output.args
    assert len(picture) == 4 and f"PSNR: {psnr:.2f} dB" in text and 0 < ssim < 1
    assert (mean, maximum) == pytest.approx((0.025, 0.1), 1e-4)
    assert seen.sentence in text and "image 3 of 4" in output.ui["int8_compare"][0]["caption"]
    (same,) = comfy.execute("Int8Compare", reference=reference, candidate=reference).ui["int8_compare"]
    assert (same["title"], same["caption"]) == ("Identical", "")
    assert [(comfy.base / "temp" / image["filename"]).is_file() for image in output.ui["images"]] == [True]


def test_the_node_counts_every_stream_of_a_video_and_audio_latent(comfy):
    from comfy.nested_tensor import NestedTensor

    video, audio = noise(1, 4, 2, 3, 3), noise(1, 8, 9)
    reference, candidate = (latent(NestedTensor([video, audio + shift])) for shift in (0, 1))
    _, _, mean, maximum, _, ssim, _ = comfy.run("Int8Compare", reference=reference, candidate=candidate)
    assert (mean, maximum) == pytest.approx((0.5, 1)) and math.isnan(ssim)
