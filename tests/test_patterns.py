import cv2
import numpy as np
import pytest
import skimage.data

from crwkv_sr.data import patterns
from crwkv_sr.errors import InputError


def test_patterns_have_edges_that_their_paint_lacks():
    flat = [np.full((1, 5, 3), 128, np.uint8)]
    drawn = np.array([patterns.draw(flat, 48, np.random.default_rng(seed)) for seed in range(20)])
    assert (drawn.shape, drawn.dtype) == ((20, 48, 48, 3), np.uint8)
    assert np.median(np.abs(np.diff(drawn.astype(int), axis=1)).max((1, 2, 3))) > 40


def test_faint_lines_are_few_and_of_both_signs_in_a_photo_of_any_shape():
    drawn = patterns.with_faint_lines(np.full((300, 700, 3), 128, np.uint8), np.random.default_rng(0)).astype(int) - 128
    assert 0.01 < (drawn != 0).mean() < 0.08
    assert drawn.min() < -10 and drawn.max() > 10
    assert not np.ptp(drawn, axis=2).any()


def test_a_folder_is_the_same_each_time_at_any_depth_and_never_replaced(tmp_path):
    photo = skimage.data.camera()[:64, :64]
    for name, image in {"8": photo, "16": photo * np.uint16(257)}.items():
        (tmp_path / name).mkdir()
        cv2.imwrite(tmp_path / name / "photo.png", image)
        patterns.write(tmp_path / name, tmp_path / f"out{name}", count=3, side=32)
    first, second = ([path.read_bytes() for path in sorted((tmp_path / name).iterdir())] for name in ("out8", "out16"))
    assert first == second
    assert len(set(first)) == 3
    with pytest.raises(InputError, match="exists already"):
        patterns.write(tmp_path / "8", tmp_path / "out8")
