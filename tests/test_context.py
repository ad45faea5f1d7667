"""A picture is judged whole: CRWKV's tiles pool their scans."""

import numpy as np
import pytest
import skimage.data
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from networks import operators_called
from PIL import Image
from skimage.metrics import peak_signal_noise_ratio as psnr
from torch import nn

import crwkv_sr
from crwkv_sr.archs import CRWKV
from crwkv_sr.data.camera import CameraNoise
from crwkv_sr.errors import InputError
from crwkv_sr.inference.tiling import TILE, pooling, self_ensemble, sizes, spans, tiled
from crwkv_sr.inference.tiling.tiler import Tiler
from crwkv_sr.layers import CRM
from crwkv_sr.ops import fused


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def gravel_path(width):
    grains = np.array(Image.fromarray(skimage.data.gravel()).resize((170, 170), Image.LANCZOS))
    path = (np.tile(grains, (2, 14))[:320, :width, None] * 0.5 + (70, 60, 45)).astype(np.uint8)
    return np.hstack([skimage.data.astronaut()[:320], path])


def small_crwkv(num_blocks=(1, 0, 0, 0), **options):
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


def test_small_tiles_lose_little_on_a_noisy_picture():
    net, clean = crwkv_sr.load("denoise"), gravel_path(1000)
    noisy = CameraNoise(sigma=10, clean=0, white=0)(clean, np.random.default_rng(0))
    whole, tiles = (psnr(clean, crwkv_sr.restore(net, noisy, tile=tile)) for tile in (0, 208))
    assert tiles != whole and tiles == pytest.approx(whole, abs=0.1)


def test_a_noisy_picture_scores_as_it_does_whole():
    net, clean = crwkv_sr.load("denoise"), np.tile(gravel_path(1000), (5, 1, 1))[:1500, :1500]
    assert clean[..., 0].size > sizes.WHOLE_TILES * TILE**2
    noisy = CameraNoise(sigma=10, clean=0, white=0)(clean, np.random.default_rng(0))
    whole, tiles = (psnr(clean, crwkv_sr.restore(net, noisy, tile=tile)) for tile in (0, TILE))
    assert tiles == pytest.approx(whole, abs=0.1)


def test_a_picture_of_few_tiles_is_run_whole():
    net, x = small_crwkv(), quarters()
    torch.testing.assert_close(tiled(net, x, tile=128), net(x))


@pytest.mark.parametrize("shift_in", ["both", "none"])
def test_each_picture_of_a_batch_has_its_own_context(shift_in):
    net, x = small_crwkv(shift_in=shift_in), quarters(2)
    whole, blind = net(x), tiled(net.forward, x, tile=88)
    assert error(tiled(net, x, tile=88), whole) < error(blind, whole) / 100


def test_each_turn_of_the_ensemble_has_its_own_context():
    net, x = small_crwkv(), quarters()
    whole, blind = self_ensemble(net, x), tiled(lambda tile: self_ensemble(net, tile), x, tile=88)
    result = torch.cat(list(Tiler(net, sizes.Tiling(88, kept=1e9), ensemble=True).strips(x)), -2)
    assert error(result, whole) < error(blind, whole) / 100


@pytest.mark.parametrize("size", [(1, 33000), (3700, 9)])
def test_thin_pictures_are_restored_and_progress_is_counted(size):
    x, steps = torch.full((1, 3, *size), 40000, dtype=torch.uint16), []
    result = crwkv_sr.restore(small_crwkv(), x, tile=64, overlap=0, progress=lambda *step: steps.append(step))
    assert result.shape == x.shape
    assert steps == [(done + 1, len(steps)) for done in range(-(-max(size) // 64))]


def test_autocast_keeps_the_context():
    net, x = small_crwkv(), quarters()
    whole, blind = net(x), tiled(net.forward, x, tile=88)
    with torch.autocast("cpu", torch.bfloat16):
        assert error(tiled(net, x, tile=88), whole) < error(blind, whole) / 4


@pytest.mark.parametrize(("size", "overlap"), [((237, 283), 16), ((240, 288), 21), ((250, 281), 40)])
def test_every_level_pools_its_scans_at_any_size_and_overlap(size, overlap):
    net, x = small_crwkv((1, 1, 1, 0), residual_scale=0.5), quarters(1, *size)
    whole, blind = net(x), tiled(net.forward, x, tile=88, overlap=overlap)
    assert error(tiled(net, x, tile=88, overlap=overlap), whole) < error(blind, whole) / 10


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(st.integers(1, 400), st.integers(0, 40), st.integers(8, 60), st.sampled_from([1, 2, 4, 8]))
def test_each_token_counts_in_one_tile(size, overlap, step, stride):
    def tokens(start, stop):
        return range(start // stride, -(-stop // 8) * 8 // stride)

    counted = []
    places = spans(size, overlap + step, overlap)
    for span, side in zip(places, pooling.sides(places), strict=True):
        counted += tokens(span.start, span.stop)[side.counted(stride)]
    assert counted == list(tokens(0, size))


@pytest.mark.parametrize("kept", [0, 240 * 288 // 2])
def test_maps_too_large_to_keep_are_computed_again(monkeypatch, kept):
    net, x, stems = small_crwkv((1, 1, 0, 0)), quarters(), []
    net.stem.register_forward_hook(lambda _, inputs, output: stems.append(1) if output.shape[1] > 32 else None)
    expected, tiles = tiled(net, x, tile=88), len(stems)
    assert tiles == 4 * 4
    monkeypatch.setattr(sizes, "KEPT_PIXELS", kept)
    torch.testing.assert_close(tiled(net, x, tile=88), expected, atol=5e-3, rtol=0)
    assert len(stems) > 4 * tiles


def test_a_kept_map_does_not_overflow():
    net, x = small_crwkv(), quarters()
    net.stem.bias.data[0] = -1e6
    torch.testing.assert_close(tiled(net, x, tile=88)[..., :32, :32], net(x)[..., :32, :32], rtol=1e-3, atol=50)


def test_pooled_tiles_run_on_the_rows_operators():
    called = operators_called(lambda: tiled(small_crwkv(), quarters(), tile=88))
    assert {name for name, _ in called} == {"conv", "join", "channel_mix", "crm_tokens", "bi_wkv", "crm_finish"}


@pytest.mark.parametrize("name", ["crm_tokens", "crm_finish"])
def test_tiles_pool_their_scans_while_a_kernel_is_still_to_be_compiled(monkeypatch, name):
    net, x = small_crwkv(), quarters()
    expected = tiled(net, x, tile=88)
    monkeypatch.setattr(getattr(fused, name), "fused", lambda *_: None)
    torch.testing.assert_close(tiled(net, x, tile=88), expected, atol=5e-3, rtol=0)


def negated(_, inputs, output):
    return -output


class OtherGate(CRM):
    def finish(self, r, scanned):
        return -self.output(r.tanh() * scanned)


class AlongColumns(CRM):
    def forward(self, x):
        return super().forward(x.transpose(1, 2)).transpose(1, 2)


class BothWays(CRM):
    def forward(self, x):
        return super().forward(x) - super().forward(-x.transpose(1, 2)).transpose(1, 2)


class Inverting(CRWKV):
    def forward(self, image):
        return 1 - super().forward(1 - image)


class Branching(CRWKV):
    def forward(self, image):
        return super().forward(image if image.max() < 0 else 1 - image)


class ChangingInPlace(CRWKV):
    def forward(self, image):
        result = super().forward(image)
        result.neg_()
        return result


def turned_into(kind, module):
    module.__class__ = kind


EDITS = {
    "a hook on a CRM": lambda net: net.decoders[0][0].spatial.register_forward_hook(negated),
    "a hook in a CRM": lambda net: net.decoders[0][0].spatial.value.register_forward_hook(negated),
    "a hook on a block": lambda net: net.decoders[0][0].register_forward_hook(negated),
    "a hook on a stage": lambda net: net.encoders[0].register_forward_hook(negated),
    "a hook on the network": lambda net: net.register_forward_pre_hook(lambda _, inputs: 1 - inputs[0]),
    "a CRM's subclass": lambda net: turned_into(OtherGate, net.decoders[0][0].spatial),
    "another scan order": lambda net: turned_into(AlongColumns, net.decoders[0][0].spatial),
    "two scans": lambda net: turned_into(BothWays, net.decoders[0][0].spatial),
    "a plain half": lambda net: setattr(net.decoders[0][0], "channel", nn.Linear(32, 32)),
    "a wrapped CRM": lambda net: setattr(
        block := net.decoders[0][0], "spatial", nn.Sequential(block.spatial, nn.ReLU())
    ),
    "the network's subclass": lambda net: turned_into(Inverting, net),
    "a forward that branches": lambda net: turned_into(Branching, net),
    "a forward that works in place": lambda net: turned_into(ChangingInPlace, net),
}


@pytest.mark.parametrize("edit", EDITS)
def test_an_edited_network_runs_as_edited_and_keeps_its_context(edit):
    net, x, stems = small_crwkv(), quarters(1, 200, 240), []
    unedited = net(x)
    EDITS[edit](net)
    whole, blind = net(x), tiled(lambda tile: net(tile), x, tile=72)
    net.stem.register_forward_hook(lambda _, inputs, output: stems.append(1) if output.shape[1] > 32 else None)
    assert error(tiled(net, x, tile=72), whole) < min(error(blind, whole), error(unedited, whole)) / 20
    assert len(stems) == 16 * (3 if edit.startswith("a forward") else 1)  # what cannot be split starts again


def test_a_crm_that_scans_windows_of_its_own_is_left_to_them():
    class InRows(CRM):
        def forward(self, x):
            return super().forward(x.flatten(0, 1)[:, None]).view(x.shape)

    net, x = small_crwkv(), quarters()
    for block in net.encoders[0][0], net.decoders[0][0]:
        turned_into(InRows, block.spatial)
    assert torch.equal(tiled(net, x, tile=88), tiled(net.forward, x, tile=88))


def test_tiles_that_part_ways_are_refused():
    class Skipping(CRM):
        def forward(self, x):
            return x if x.shape[1] > 32 else super().forward(x)

    net = small_crwkv()
    turned_into(Skipping, net.encoders[0][0].spatial)
    with pytest.raises(InputError, match="tile size of 0"):
        tiled(net, quarters(), tile=88)


def test_a_wrapped_network_keeps_its_context():
    net, x = small_crwkv(), quarters()
    for wrapped in nn.DataParallel(net), nn.Sequential(net):
        assert torch.equal(tiled(wrapped, x, tile=88), tiled(net, x, tile=88))


def test_the_wrong_number_of_channels_is_named():
    with pytest.raises(InputError, match=r"\[B, 3, H, W\]"):
        tiled(small_crwkv(), quarters()[:, :2], tile=88)


def test_an_empty_batch_stays_empty():
    assert tiled(small_crwkv(), quarters()[:0], tile=88).shape == (0, 3, 240, 288)


def test_sixteen_bits_can_be_turned_for_the_ensemble():
    net, x = small_crwkv(), (quarters(height=48, width=900) * 65535).round()
    deep, floats = (
        crwkv_sr.restore(net, picture, tile=64, ensemble=True, precision="float32")
        for picture in (x.to(torch.uint16), x / 65535)
    )
    torch.testing.assert_close(deep / 65535, floats, atol=1e-4, rtol=0)
