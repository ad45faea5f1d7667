"""The rule that maps stored values to a network's and back."""

import numpy as np
import pytest
import skimage.data
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from crwkv_sr.errors import InputError
from crwkv_sr.inference.values import Values, checked_range

CLEAN = skimage.data.camera()[60:188, 130:258] * 0.8 + 25
NOISY = CLEAN + np.random.default_rng(0).normal(0, 10, CLEAN.shape)
RANGES = [  # gain, offset and type
    (2 / 255, -1, "f4"),
    (1200 / 255, -1000, "f4"),
    (1200 / 255, -1000, "i2"),
    (30 / 255, -35, "f4"),
    (8, 28000, "u2"),
    (1e-9, 0, "f4"),
    (1e-4, 0.5, "f4"),
    (1, 1e9, "f8"),
    (1000, -(10**9), "i4"),
]


def values(pixels, *options):
    return Values(torch.from_numpy(np.atleast_3d(pixels)).permute(2, 0, 1), *options)


def seen(found):
    return found.pixels.float() / found.peak


def unchanged(found):
    """What comes of a network that does nothing."""
    return found.stored(seen(found) + (0 if found.excess is None else found.excess))


@pytest.mark.parametrize(("gain", "offset", "kind"), RANGES)
def test_a_network_sees_much_the_same_picture_in_any_units_with_or_without_noise(gain, offset, kind):
    noisy, clean = (values((image * gain + offset).astype(kind)) for image in (NOISY, CLEAN))
    assert np.abs(seen(noisy)[0].numpy() - NOISY / 255).max() < 0.1
    (black, white, *_), (clean_black, clean_white, *_) = noisy.levels[0], clean.levels[0]
    assert white - black == pytest.approx(clean_white - clean_black, rel=0.08)


@pytest.mark.parametrize(
    ("pixels", "expected"),
    [
        ((NOISY / 8).astype("u1"), (0, 255)),
        ((NOISY / 8).astype("u1") * np.uint16(257), (0, 65535)),
        ((NOISY / 8).astype("u1") / 255, (0, 1)),
        ((CLEAN * 250).astype("u2"), (0, 65535)),
        ((CLEAN * 16).astype("u2"), (0, 4095)),
        ((CLEAN * 16).astype("i2"), (0, 4095)),
        (CLEAN / 255 + np.random.default_rng(0).normal(0, 75 / 255, CLEAN.shape), (0, 1)),
        (CLEAN / 1000 + 0.5, (0, 1)),
        (NOISY / 127.5 - 1, (-1, 1)),
        (NOISY, (0, 255)),
    ],
)
def test_customary_ranges_are_kept_and_nothing_goes_round_the_network(pixels, expected):
    found = values(pixels)
    assert found.levels[0][:2] == expected and found.excess is None and found.missing is None
    assert (found.pixels.data_ptr() == pixels.ctypes.data) == (expected[0] == 0)


def test_bands_have_levels_of_their_own_and_colours_share_theirs():
    bands = np.dstack([NOISY * gain + offset for gain, offset in ((5, -900), (0.01, 30), (300, -1e4), (1e-6, 0))])
    found = seen(values(bands))
    torch.testing.assert_close(found, found[:1].expand(4, -1, -1), atol=0.02, rtol=0)
    assert len(values(bands[..., :3]).levels) == 1


def test_a_given_range_is_obeyed_and_what_lies_far_beyond_goes_round():
    pixels = (CLEAN * 12 - 1000).astype("i2")
    found = values(pixels, (-160, 240))
    inside = (pixels >= -160) & (pixels <= 240)
    np.testing.assert_allclose(seen(found)[0][inside], (pixels[inside] + 160) / 400, atol=1e-6)
    assert seen(found).abs().max() < 2
    np.testing.assert_array_equal(unchanged(found)[0], pixels)


@pytest.mark.parametrize("bad", [(1, 1), (2, 1), (0, np.inf), (np.nan, 1), (1,), "ab", 5])
def test_a_bad_range_is_refused(bad):
    with pytest.raises(InputError, match="two numbers"):
        checked_range(bad)


@pytest.mark.parametrize(
    ("gain", "offset", "kind", "mark", "nodata"),
    [
        (1 / 255, 0, "f4", np.nan, None),
        (1 / 255, 0, "f4", -np.inf, None),
        (1 / 255, 0, "f4", -9999, None),
        (5, -1000, "f4", np.finfo("f4").min, float(np.finfo("f4").min)),
        (5, -1000, "i2", -32768, None),
        (8, 28000, "u2", 0, None),
        (16, 0, "u2", 65535, None),
        (0.5, 10, "u1", 0, 0),
    ],
)
def test_missing_values_stay_where_they_were_and_spoil_no_neighbour(gain, offset, kind, mark, nodata):
    whole = (NOISY.clip(0, 255) * gain + offset).astype(kind)
    holed, gaps = whole.copy(), np.zeros(whole.shape, bool)
    gaps[90:, :30] = gaps[::17, ::13] = True
    holed[gaps] = mark
    found, plain = values(holed, None, nodata), seen(values(whole))
    assert np.array_equal(found.missing[0], gaps) and found.excess is None
    assert (seen(found) - plain)[0][~gaps].abs().max() < 0.03
    assert plain.min() - 0.03 < seen(found).min() < seen(found).max() < plain.max() + 0.03

    large = seen(found).repeat_interleave(2, 1).repeat_interleave(2, 2)
    strips = [found.stored(large[:, top : top + 51].clone(), top, 256) for top in range(0, 256, 51)]
    np.testing.assert_allclose(torch.cat(strips, 1)[0], holed.repeat(2, 0).repeat(2, 1), rtol=1e-6, atol=1e-4)


def test_a_phantoms_air_and_a_value_in_the_given_range_are_not_missing():
    assert values(np.choose((CLEAN // 60).astype(int), [-1000, 0, 40, 1000]).astype("i2")).missing is None
    thermal = np.where(CLEAN > 60, NOISY * 8 + 28000, 0).astype("u2")
    assert values(thermal).missing is not None and values(thermal, (0, 65535)).missing is None


@pytest.mark.parametrize("nodata", [0, 255])
def test_a_result_never_becomes_missing(nodata):
    found = values(CLEAN.astype("u1"), None, nodata)
    assert found.stored(torch.full((1, 128, 128), nodata / 255)).unique().tolist() == [abs(nodata - 1)]


@settings(max_examples=150, derandomize=True, deadline=None)
@given(st.sampled_from(["u1", "u2", "i2", "f4"]), st.data())
def test_any_picture_comes_back_from_a_network_that_does_nothing(kind, data):
    numbers = st.floats(-1e6, 1e6, width=32) | st.just(np.nan) if kind == "f4" else None
    shape = arrays.array_shapes(min_dims=3, max_dims=3, max_side=9)
    pixels = data.draw(arrays.arrays(kind, shape, elements=numbers))
    found = values(pixels)
    assert seen(found).isfinite().all()
    tolerance = 1e-5 * max(np.abs(np.nan_to_num(pixels)).max(), 1) if kind == "f4" else 0
    np.testing.assert_allclose(unchanged(found).permute(1, 2, 0), pixels, rtol=0, atol=tolerance)
