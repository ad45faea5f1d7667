"""The steps on either side of a network: what it is shown in gaps, and what its result is held to."""

import pytest
import torch

from crwkv_sr.inference.fidelity import hold_
from crwkv_sr.inference.mirroring import mirrored


def noise(*shape, seed=0):
    return torch.rand(shape, generator=torch.Generator().manual_seed(seed))


def luma(rgb):
    return 0.299 * rgb[:, 0] + 0.587 * rgb[:, 1] + 0.114 * rgb[:, 2]


@pytest.mark.parametrize("scale", [1, 2, 3])
def test_a_flat_area_is_flat_from_four_pixels_off_an_object(scale):
    x = torch.full((1, 1, 20, 30), 200, dtype=torch.uint8)
    x[..., 10, 20] = 0
    drawn = noise(1, 1, 20 * scale, 30 * scale)
    expected, near = (
        torch.full_like(drawn, 200) / 255,
        (..., slice(6 * scale, 15 * scale), slice(16 * scale, 25 * scale)),
    )
    expected[near] = drawn[near]
    hold_(drawn, 0, x, 255)
    assert torch.equal(drawn, expected)


def test_grey_stays_grey_and_the_luma_is_the_networks():
    x, drawn = noise(1, 3, 12, 16), noise(1, 3, 24, 32, seed=1)
    x[..., :8] = x[:, :1, :, :8]
    hold_(held := drawn.clone(), 0, x, 1)
    assert (held.amax(1) - held.amin(1))[..., :12].max() < 1e-6
    assert (held.amax(1) - held.amin(1))[..., 16:].mean() > 0.4
    torch.testing.assert_close(luma(held), luma(drawn))


def test_strips_are_held_as_the_whole_is():
    x, whole = (noise(2, 3, 21, 9) > 0.997).float(), noise(2, 3, 42, 18)
    strips = [strip.clone() for strip in whole.split(8, 2)]
    hold_(whole, 0, x, 1)
    for number, strip in enumerate(strips):
        hold_(strip, 8 * number, x, 1)
    torch.testing.assert_close(torch.cat(strips, 2), whole)


@pytest.mark.parametrize("kind", [torch.uint8, torch.uint16, torch.float32])
def test_a_gap_holds_the_mirror_image_folded_to_and_fro(kind):
    gaps = torch.ones(7, 10, dtype=torch.bool)
    gaps[4:6, 2:5] = False
    rows, columns = torch.tensor([4, 5, 5, 4, 4, 5, 5]), torch.tensor([3, 2, 2, 3, 4, 4, 3, 2, 2, 3])
    assert torch.equal(mirrored(torch.arange(70).view(1, 7, 10).to(kind), gaps)[0].long(), 10 * rows[:, None] + columns)


@pytest.mark.parametrize("share", [0.05, 0.5, 0.99])
def test_nothing_of_a_gap_is_left_and_nothing_else_changes(share):
    planes, gaps = noise(2, 30, 40), noise(30, 40, seed=1) < share
    filled = mirrored(planes.masked_fill(gaps, torch.nan), gaps)
    assert filled.isfinite().all()
    assert torch.equal(filled[:, ~gaps], planes[:, ~gaps])
