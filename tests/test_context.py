"""A picture is judged whole: CRWKV's tiles pool their scans."""

import numpy as np
import pytest
import skimage.data
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from skimage.metrics import peak_signal_noise_ratio as psnr

import crwkv_sr
from crwkv_sr import ops
from crwkv_sr.archs import CRWKV
from crwkv_sr.data.camera import CameraNoise
from crwkv_sr.errors import InputError
from crwkv_sr.inference import context
from crwkv_sr.inference.deferred import Deferred
from crwkv_sr.inference.split_block import SplitBlock
from crwkv_sr.inference.tiling import HELD, TILE, restored_strips, self_ensemble, spans, tiled


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def gravel_path(width):
    grains = np.array(Image.fromarray(skimage.data.gravel()).resize((170, 170), Image.LANCZOS))
    path = (np.tile(grains, (2, 14))[:320, :width, None] * 0.5 + (70, 60, 45)).astype(np.uint8)
    return np.hstack([skimage.data.astronaut()[:320], path])


def far_sighted(num_blocks=(1, 0, 0, 0), **options):
    """A tiny CRWKV whose result is mostly its scans'."""
    torch.manual_seed(0)
    return CRWKV(dim=16, num_blocks=num_blocks, num_refinement_blocks=0, hidden_ratio=1, **options).eval()


def quarters(count=1, height=240, width=288):
    colours = torch.rand(count, 3, 2, 2, generator=torch.Generator().manual_seed(1))
    return torch.nn.functional.interpolate(colours, (height, width))


def error(actual, expected):
    return float((actual - expected).abs().median())


def test_a_tile_of_clean_gravel_is_not_taken_for_noise():
    net, clean = crwkv_sr.load("denoise"), gravel_path(1000)
    whole, tiles = (psnr(clean, crwkv_sr.restore(net, clean, tile=tile)) for tile in (0, 208))
    assert min(whole, tiles) > 50


def test_a_noisy_picture_scores_as_it_does_whole():
    net, clean = crwkv_sr.load("denoise"), np.tile(gravel_path(1000), (5, 1, 1))[:1500, :1500]
    assert clean[..., 0].size > HELD * TILE**2
    noisy = CameraNoise(sigma=10, clean=0, white=0)(clean, np.random.default_rng(0))
    whole, tiles = (psnr(clean, crwkv_sr.restore(net, noisy, tile=tile)) for tile in (0, TILE))
    assert tiles == pytest.approx(whole, abs=0.1)


def test_a_picture_of_few_tiles_is_run_whole():
    net, x = far_sighted(), quarters()
    torch.testing.assert_close(tiled(net, x, tile=128), net(x))


@pytest.mark.parametrize("shift_in", ["both", "none"])
def test_each_picture_of_a_batch_has_its_own_context(shift_in):
    net, x = far_sighted(shift_in=shift_in), quarters(2)
    whole, blind = net(x), tiled(net.forward, x, tile=88)
    assert error(tiled(net, x, tile=88), whole) < error(blind, whole) / 100


def test_each_turn_of_the_ensemble_has_its_own_context():
    net, x = far_sighted(), quarters()
    whole, blind = self_ensemble(net, x), tiled(lambda tile: self_ensemble(net, tile), x, tile=88)
    result = torch.cat(list(restored_strips(net, x, tile=88, ensemble=True, batch=2)), -2)
    assert error(result, whole) < error(blind, whole) / 100


@pytest.mark.parametrize("size", [(1, 33000), (3700, 9)])
def test_thin_pictures_are_restored_and_progress_is_counted(size):
    x, steps = torch.full((1, 3, *size), 40000, dtype=torch.uint16), []
    strips = restored_strips(
        far_sighted(), x, peak=65535, tile=64, overlap=0, batch=200, progress=lambda *s: steps.append(s)
    )
    result = torch.cat(list(strips), -2)
    assert result.shape == x.shape
    assert result.isfinite().all()
    assert steps == [(done + 1, len(steps)) for done in range(-(-max(size) // 64))]


def test_autocast_keeps_the_context():
    net, x = far_sighted(), quarters()
    whole, blind = net(x), tiled(net.forward, x, tile=88)
    with torch.autocast("cpu", torch.bfloat16):
        assert error(tiled(net, x, tile=88), whole) < error(blind, whole) / 4


@pytest.mark.parametrize(("size", "overlap"), [((237, 283), 16), ((240, 288), 21), ((250, 281), 40)])
def test_every_level_pools_its_scans_at_any_size_and_overlap(size, overlap):
    net, x = far_sighted((1, 1, 1, 0), residual_scale=0.5), quarters(1, *size)
    whole, blind = net(x), tiled(net.forward, x, tile=88, overlap=overlap)
    assert error(tiled(net, x, tile=88, overlap=overlap), whole) < error(blind, whole) / 10


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(st.integers(1, 400), st.integers(0, 40), st.integers(8, 60), st.sampled_from([1, 2, 4, 8]))
def test_each_token_counts_in_one_tile(size, overlap, step, stride):
    def tokens(start, stop):
        return range(start // stride, -(-stop // 8) * 8 // stride)

    counted = []
    for side in context._sides(spans(size, overlap + step, overlap)):
        own = tokens(side.span.start, side.span.stop)
        counted += own[side.counted_in(len(own))]
    assert counted == list(tokens(0, size))


@pytest.mark.parametrize("kept", [0, 240 * 288 // 2])
def test_maps_too_large_to_keep_are_computed_again(monkeypatch, kept):
    net, x, stems = far_sighted((1, 1, 0, 0)), quarters(), []
    net.stem.register_forward_hook(lambda *_: stems.append(1))
    expected, tiles = tiled(net, x, tile=88), len(stems)
    assert tiles == 4 * 4
    monkeypatch.setattr(context, "KEPT", kept)
    torch.testing.assert_close(tiled(net, x, tile=88), expected, atol=5e-3, rtol=0)
    assert len(stems) > 4 * tiles


@pytest.mark.parametrize("peak", [3.0, -1e6])
def test_a_kept_map_is_computed_once_and_does_not_overflow(peak):
    calls = []
    kept = Deferred(lambda: calls.append(1) or torch.tensor([1, peak]), room=2)
    users = [Deferred(torch.neg, kept) for _ in range(2)]
    assert [user().tolist() for user in users] == [[-1, -peak]] * 2
    assert calls == [1]


@pytest.mark.parametrize(("width", "columns"), [(1, slice(0, 9)), (70, slice(0, 66)), (133, slice(67, 140))])
def test_the_kernels_of_a_split_block_match_its_definition(width, columns):
    split, x = SplitBlock(far_sighted().decoders[0][0]), torch.randn(2, 5, width, 32)
    scanned = torch.randn(2, 5, 32)
    actual = split.tokens(x, columns), split.finish(x, scanned)
    with ops.using("torch"):
        torch.testing.assert_close(actual, (split.tokens(x, columns), split.finish(x, scanned)), atol=1e-4, rtol=1e-4)


def test_a_wrapped_network_keeps_its_context():
    net, x = far_sighted(), quarters()
    assert torch.equal(tiled(torch.nn.DataParallel(net), x, tile=88), tiled(net, x, tile=88))


def test_the_wrong_number_of_channels_is_named():
    with pytest.raises(InputError, match=r"\[B, 3, H, W\]"):
        tiled(far_sighted(), quarters()[:, :2], tile=88)


def test_an_empty_batch_stays_empty():
    assert tiled(far_sighted(), quarters()[:0], tile=88).shape == (0, 3, 240, 288)


def test_sixteen_bits_can_be_turned_for_the_ensemble():
    net, x = far_sighted(), (quarters(height=48, width=900) * 65535).round()
    deep, floats = (
        torch.cat(list(restored_strips(net, picture, peak=65535, tile=64, batch=20, ensemble=True)), -2)
        for picture in (x.to(torch.uint16), x)
    )
    torch.testing.assert_close(deep, floats)
