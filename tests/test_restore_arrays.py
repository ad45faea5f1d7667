import numpy as np
import pytest
import skimage.data
import torch
from crwkv_sr.kernels.cpu.runtime.processor import FAST_BFLOAT16
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from torch import nn

import crwkv_sr
from crwkv_sr.archs import CRWKV, OmniRWKVSR
from crwkv_sr.errors import InputError
from crwkv_sr.inference import pipeline, precision
from crwkv_sr.inference.recipe import Recipe, Settings
from crwkv_sr.inference.resampling import StripResizer, bicubic, resized

pytestmark = pytest.mark.usefixtures("in_float32")


def enlarger(**switches):
    torch.manual_seed(0)
    return OmniRWKVSR(upscale=2, embed_dim=16, depths=(1,), bicubic_base=True, head_scale=0.1, **switches)


def noise(*shape):
    return np.random.default_rng(0).random(shape, np.float32)


@pytest.mark.parametrize("in_chans", [1, 3])
@pytest.mark.parametrize("channels", [(), (1,), (2,), (3,), (4,)])
@pytest.mark.parametrize(("dtype", "peak"), [("u1", 255), ("u2", 65535), (">u2", 65535), ("f2", 1), ("f8", 1)])
def test_the_result_is_of_the_same_kind(in_chans, channels, dtype, peak):
    net, image = enlarger(in_chans=in_chans), (noise(5, 7, *channels) * peak).astype(dtype)
    result = crwkv_sr.restore(net, image)
    assert (result.shape, result.dtype) == ((10, 14, *channels), image.dtype)
    exact = crwkv_sr.restore(net, (image / peak).astype(np.float32))
    assert np.abs(result / peak - exact).max() <= (1e-3 if peak == 1 else 0.6 / peak)


@pytest.mark.parametrize("size", [(1, 1), (1, 30), (19, 22)])
def test_the_result_is_the_networks(size):
    torch.manual_seed(0)
    net, image = CRWKV(dim=16, num_blocks=(1, 0, 0, 1), num_refinement_blocks=0), noise(*size, 4)
    expected = net(torch.from_numpy(image[..., :3]).permute(2, 0, 1)[None]).detach()[0].permute(1, 2, 0).clamp(0, 1)
    result = crwkv_sr.restore(net, image)
    np.testing.assert_allclose(result[..., :3], expected, atol=1e-5)
    assert np.array_equal(result[..., 3], image[..., 3])
    net(torch.rand(1, 3, 8, 8)).sum().backward()  # restoring must leave the network fit for training


@pytest.mark.parametrize("bits", [8, 10, 12, 14])
def test_fewer_bits_stored_in_16_are_restored_at_their_own_range(bits):
    white = 2**bits - 1
    image = (noise(6, 6, 4) * white).astype(np.uint16)
    image[..., 3] = 65535
    expected = crwkv_sr.restore(enlarger(), image[..., :3] / white) * white
    assert np.abs(crwkv_sr.restore(enlarger(), image)[..., :3] - expected).max() <= 0.51


def test_ten_bits_with_a_hot_pixel_are_denoised():
    clean = skimage.data.camera()[60:188, 160:288] / 255 * 1023
    noisy = np.random.default_rng(0).normal(clean, 20).clip(0, 1023).round().astype(np.uint16)
    clean[5, 5] = noisy[5, 5] = 65535
    result = crwkv_sr.restore("denoise", noisy)
    assert np.abs(result - clean).mean() < 0.7 * np.abs(noisy - clean).mean() and result[5, 5] > 64000


def test_a_dark_8_bit_picture_widened_to_16_gives_the_same_result():
    dark = (noise(6, 6, 3) * 30).astype(np.uint8)
    wide = crwkv_sr.restore(enlarger(), dark * np.uint16(257))
    assert np.abs(wide / 257 - crwkv_sr.restore(enlarger(), dark)).max() <= 0.51


def test_a_black_and_white_photo_in_rgb_is_not_tinted():
    grey = noise(9, 9)
    result = crwkv_sr.restore(enlarger(), np.dstack([grey] * 3))
    assert np.array_equal(result, np.dstack([crwkv_sr.restore(enlarger(), grey)] * 3))


@pytest.mark.parametrize(("dtype", "unit"), [(np.uint8, 1), (np.uint16, 257)])
@pytest.mark.parametrize("faint", [0, 1])
@pytest.mark.parametrize("scale", [2, 2.5])
def test_a_cut_out_gets_no_fringe_whatever_it_hides_and_keeps_that(dtype, unit, faint, scale):
    logo = (noise(16, 16, 4) * 255).astype(dtype) * unit
    logo[..., 3] = faint
    logo[6:12, 4:10] = np.multiply((250, 200, 40, 255), unit)
    result = crwkv_sr.restore(enlarger(), logo, scale=scale)
    assert np.array_equal(result[0, 0], logo[0, 0]) and result[20, 15, 3] == 255 * unit
    visible = result[..., 3] > 4 * unit
    assert np.abs(result[visible][:, :3] / unit - [250, 200, 40]).max() <= 1


def test_views_and_read_only_arrays_are_taken():
    image = noise(8, 9, 3)[::-1, :, ::-1]
    image.flags.writeable = False
    assert np.array_equal(crwkv_sr.restore(enlarger(), image), crwkv_sr.restore(enlarger(), image.copy()))


def test_tiles_are_close_to_the_whole_image_and_counted():
    image, calls = noise(70, 112, 3), []
    tiles = crwkv_sr.restore(enlarger(), image, tile=48, overlap=16, progress=lambda *call: calls.append(call))
    assert 0 < np.abs(tiles - crwkv_sr.restore(enlarger(), image, tile=0)).max() < 1 / 255
    assert calls == [(3, 6), (6, 6)]  # those of one size in a row share a call


def test_with_the_ensemble_turning_the_image_turns_the_result():
    def gap(**options):
        image = noise(9, 12, 3)
        turned = crwkv_sr.restore(enlarger(), np.rot90(image), **options)
        return np.abs(turned - np.rot90(crwkv_sr.restore(enlarger(), image, **options))).max()

    assert gap(ensemble=True) < 1e-5 < 1e-3 < gap()


@pytest.mark.parametrize(
    ("image", "message"),
    [
        (noise(3, 8, 8), "channels last"),
        (noise(0, 8, 3), "H x W"),
        (noise(1, 8, 8, 3), "H x W"),
        (np.zeros((8, 8), np.int64), "int64"),
        (torch.zeros(8, 8), "a tensor must be"),
        (torch.zeros(8, 8, 3), "a tensor must be"),
        (torch.zeros(3, 8, 8, dtype=torch.int64), "int64"),
        ([[0.5]], "not list"),
        ("absent.png", "absent.png: No such file"),
        (np.broadcast_to(np.uint8(0), (90_000, 90_000, 3)), "over the limit"),
    ],
)
def test_bad_images_are_refused(image, message):
    with pytest.raises(InputError, match=message):
        crwkv_sr.restore(enlarger(), image)


def test_a_diverged_network_gives_an_error_and_not_a_black_image():
    net = enlarger()
    net.head.bias.data[0] = torch.nan
    with pytest.raises(InputError, match="NaN"):
        crwkv_sr.restore(net, noise(4, 4, 3))


def test_an_overflow_is_not_blamed_on_the_weights():
    net = enlarger()
    net.head.bias.data[0] = 1e6
    with pytest.raises(InputError, match="overflowed in float16"), crwkv_sr.ops.unfused():  # where maps are float16
        crwkv_sr.restore(net, noise(4, 4, 3), precision="float16")


def lanczos(image, height, width):
    planes = [Image.fromarray(plane).resize((width, height), Image.LANCZOS) for plane in image.transpose(2, 0, 1)]
    return np.dstack(planes)


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.integers(1, 90), st.integers(1, 200), st.integers(1, 9), st.integers(1, 40))
def test_resizing_in_strips_is_resizing_whole(height, new_height, new_width, rows):
    image = noise(height, 5, 2)
    strips = map(
        StripResizer(height, (new_height, new_width)).add, torch.from_numpy(image).permute(2, 0, 1).split(rows, 1)
    )
    whole = torch.cat(list(strips), 1).permute(1, 2, 0)
    np.testing.assert_allclose(whole, lanczos(image, new_height, new_width), atol=1e-5)
    expected = Image.fromarray(image[..., 0]).resize((new_width, 3 * new_height), Image.BICUBIC)
    np.testing.assert_allclose(resized(image, (3 * new_height, new_width), bicubic)[..., 0], expected, atol=1e-5)


@pytest.mark.parametrize(
    ("scale", "added"), [(0.5, None), (1, None), (1.5, "photo-x2"), (2, "photo-x2"), (2.5, "photo-x4"), (5, "photo-x4")]
)
def test_a_scale_adds_the_photo_model_that_reaches_it(scale, added):
    image = noise(8, 12, 3)
    expected = lanczos(crwkv_sr.restore(added, image) if added else image, int(8 * scale), int(12 * scale)).clip(0, 1)
    np.testing.assert_allclose(crwkv_sr.restore(None, image, scale=scale), expected, atol=1e-5)


def test_a_scale_adds_nothing_to_a_model_that_enlarges():
    image = noise(8, 12, 3)
    expected = lanczos(crwkv_sr.restore(enlarger(), image), 24, 36).clip(0, 1)
    np.testing.assert_allclose(crwkv_sr.restore(enlarger(), image, size=(36, 99)), expected, atol=1e-5)


def test_a_chain_rounds_only_at_its_end():
    image, calls = (noise(20, 30, 3) * 255).astype(np.uint8), []
    exact = crwkv_sr.restore(enlarger(), crwkv_sr.restore(enlarger(), image / 255, tile=48), tile=48) * 255
    result = crwkv_sr.restore([enlarger(), enlarger()], image, tile=48, progress=lambda *call: calls.append(call))
    assert np.abs(result - exact).max() <= 0.501 and calls == [(1, 3), (3, 3)]


@pytest.mark.parametrize("strength", [0, 0.3])
def test_strength_blends_from_lanczos_to_the_result(strength):
    image = noise(70, 9, 3) / 2 + 0.25
    plain, full = lanczos(image, 140, 18), crwkv_sr.restore(enlarger(), image, tile=48)
    result = crwkv_sr.restore(enlarger(), image, strength=strength, tile=48)
    np.testing.assert_allclose(result, plain + strength * (full - plain), atol=1e-5)


@pytest.mark.parametrize(("dtype", "peak"), [(torch.uint8, 255), (torch.float32, 1), (torch.bfloat16, 1)])
def test_a_tensor_gives_a_tensor(dtype, peak):
    batch = (torch.from_numpy(noise(2, 3, 5, 7)) * peak).to(dtype).requires_grad_(peak == 1)
    result = crwkv_sr.restore(enlarger(), batch)
    assert (result.shape, result.dtype, result.is_inference()) == ((2, 3, 10, 14), dtype, False)
    expected = enlarger()(batch.float() / peak).clamp(0, 1)
    assert (result / peak - expected).abs().max() < (1e-5 if dtype == torch.float32 else 2.1e-3)
    torch.testing.assert_close(crwkv_sr.restore(enlarger(), batch[1]), result[1])
    assert crwkv_sr.restore(enlarger(), batch[:0]).shape == (0, 3, 10, 14)


@pytest.mark.parametrize("in_chans", [1, 3])
@pytest.mark.parametrize("options", [{}, {"scale": 3, "strength": 0.5}, {"strength": 0}, {"ensemble": True}])
def test_pictures_that_share_a_call_come_out_as_they_do_alone(in_chans, options):
    batch = (noise(6, 4, 6, 7) * 65535).astype(np.uint16)
    batch[1:3, :3] = batch[1:3, :1]  # black and white
    batch[4, :3] //= 64  # 10 bits
    net, sizes, calls = enlarger(in_chans=in_chans), [], []
    alone = torch.stack([crwkv_sr.restore([net, net], torch.from_numpy(one), **options) for one in batch])
    net.register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0])))
    result = crwkv_sr.restore([net, net], torch.from_numpy(batch), progress=lambda *call: calls.append(call), **options)
    assert (result.int() - alone.int()).abs().max() <= 1
    if options.get("strength") != 0:
        assert set(sizes) == ({9, 2, 3} if in_chans == 1 else {3, 2, 1})
        assert calls == [(done, 12) for done in (3, 6, 8, 10, 11, 12)]


@pytest.mark.parametrize("modes", ["L", "LA", "RGB", "RGBA", "I;16", "I", "F", "P RGB", "1 L", "CMYK RGB", "YCbCr RGB"])
def test_a_pil_image_gives_a_pil_image(modes):
    mode, expected = modes.split()[0], modes.split()[-1]
    image = Image.fromarray(skimage.data.astronaut()[100:108, 200:212])
    image = (image.convert("L") if mode == "I;16" else image).convert(mode)
    result = crwkv_sr.restore(enlarger(), image)
    assert (result.mode, result.size) == (expected, (24, 16))
    assert np.mean(result) == pytest.approx(np.mean(image.convert(expected)), abs=8)


def test_paths_serve_for_the_model_and_for_the_image(tmp_path):
    torch.save(enlarger().state_dict(), tmp_path / "net.pth")
    pixels, exif = (noise(5, 7, 3) * 255).astype(np.uint8), Image.Exif()
    exif.update({274: 6, 271: "Acme"})
    Image.fromarray(pixels).save(tmp_path / "a.png", exif=exif, dpi=(300, 300))
    result = crwkv_sr.restore(tmp_path / "net.pth", str(tmp_path / "a.png"))
    assert np.array_equal(result, crwkv_sr.restore(enlarger(), np.rot90(pixels, -1)))
    assert (dict(result.getexif()), result.info["dpi"]) == ({274: 1, 271: "Acme"}, (300, 300))
    as_stored = crwkv_sr.restore(enlarger(), Image.open(tmp_path / "a.png"))
    assert (as_stored.size, as_stored.getexif()[274]) == ((14, 10), 6)


@pytest.mark.parametrize("model", ["denoise", "photo-x2"])
def test_bfloat16_is_the_default_where_it_is_faster_and_within_68_db_of_float32(model, monkeypatch):
    net, image = crwkv_sr.load(model), skimage.data.astronaut()[100:148, 200:248] / 255
    exact, lowered = (crwkv_sr.restore(net, image, precision=name) for name in ("float32", "bfloat16"))
    assert np.square(lowered - exact).mean() < 10**-6.8 and not torch.is_autocast_enabled("cpu")
    assert np.array_equal(lowered, exact) != FAST_BFLOAT16  # other processors' kernels stay in float32
    assert np.array_equal(crwkv_sr.restore(net, image), exact)
    monkeypatch.setattr("crwkv_sr.ops.backends.has_fast_bfloat16", lambda: True)
    assert np.array_equal(crwkv_sr.restore(net, image), lowered)
    assert np.array_equal(crwkv_sr.restore(net, image, precision="float32"), exact)
    assert precision.compute_dtype(torch.nn.Sequential(net), "auto") == torch.float32


def test_a_small_tile_gets_a_small_overlap():
    image = noise(20, 40, 3)
    assert np.array_equal(*(crwkv_sr.restore(enlarger(), image, tile=16, overlap=overlap) for overlap in (None, 4)))


@pytest.mark.parametrize("strengths", [(0.3, 0.8), (0, 1), (1, 0)])
def test_each_model_of_a_chain_can_have_its_own_strength(strengths):
    image, networks = noise(40, 9, 3) / 2 + 0.25, [Affine(3, 3), enlarger()]
    expected = image
    for net, strength in zip(networks, strengths, strict=True):
        expected = crwkv_sr.restore(net, expected, strength=strength)
    np.testing.assert_allclose(crwkv_sr.restore(networks, image, strength=strengths), expected, atol=1e-5)


def test_the_model_that_a_scale_adds_can_have_a_strength_and_no_other():
    image = noise(8, 8, 3)
    named = crwkv_sr.restore([Affine(3, 3), "photo-x2"], image, strength=(1, 0.5))
    assert np.array_equal(crwkv_sr.restore(Affine(3, 3), image, scale=2, strength=(1, 0.5)), named)
    with pytest.raises(InputError, match="one strength, or one for each"):
        crwkv_sr.restore(enlarger(), image, scale=2, strength=(1, 0.5))


class Affine(nn.Module):
    """x / 2 + 1 / 4, by a network that has no weights."""

    upscale = 1

    def __init__(self, takes, gives):
        super().__init__()
        self.in_channels, self.out_channels = takes, gives

    def forward(self, x):
        assert x.shape[1] == self.in_channels
        return x.expand(-1, self.out_channels, -1, -1) / 2 + 0.25


@pytest.mark.parametrize(("takes", "bands"), [(1, 8), (3, 8), (8, 8), (4, 4), (2, 2)])
@pytest.mark.parametrize("tile", [0, 16])
def test_every_band_is_restored(takes, bands, tile):
    image = noise(20, 30, bands)
    np.testing.assert_allclose(crwkv_sr.restore(Affine(takes, takes), image, tile=tile), image / 2 + 0.25, atol=1e-6)


def test_many_bands_do_not_all_share_a_call():
    net, calls = Affine(1, 1), []
    net.register_forward_pre_hook(lambda _, inputs: calls.append(len(inputs[0])))
    crwkv_sr.restore(net, np.zeros((300, 300, 7), np.uint8))
    assert calls == [2, 2, 2, 1]


def test_a_network_of_other_bands_is_refused():
    with pytest.raises(InputError, match="takes pictures of 8 channels, but this one has 5"):
        crwkv_sr.restore(Affine(8, 8), noise(9, 9, 5))


@pytest.mark.parametrize(("channels", "expected"), [((), 3), ((2,), 4)])
def test_a_network_may_make_colour_of_grey(channels, expected):
    assert crwkv_sr.restore(Affine(1, 3), noise(9, 9, *channels), strength=0.5).shape == (9, 9, expected)


def test_a_bare_module_in_training_is_run_as_in_evaluation_and_left_as_it_was():
    torch.manual_seed(0)
    net, image = (
        nn.Sequential(nn.Conv2d(3, 12, 1), nn.BatchNorm2d(12), nn.Dropout(), nn.PixelShuffle(2)),
        noise(20, 30, 3),
    )
    result = crwkv_sr.restore(net, image, tile=16)
    assert net[2].training and net[1].num_batches_tracked == 0
    expected = net.eval()(torch.from_numpy(image).permute(2, 0, 1)[None])[0].detach().clamp(0, 1)
    np.testing.assert_allclose(result, expected.permute(1, 2, 0), atol=1e-5)


def test_a_networks_limits_on_precision_and_tiles_are_kept():
    net, seen = Affine(3, 3), []
    net.dtypes, net.tileable = (torch.float32,), False
    net.register_forward_pre_hook(lambda _, x: seen.append((x[0].shape[3], torch.is_autocast_enabled("cpu"))))
    with pytest.raises(InputError, match="does not work in float16; use float32"):
        crwkv_sr.restore(net, noise(8, 8, 3), precision="float16")
    with torch.autocast("cpu"):
        crwkv_sr.restore(net, noise(8, 600, 3))
    assert seen == [(600, False)]


def test_the_frames_of_a_file_share_their_levels_and_their_colour():
    steps = Recipe.of([Affine(3, 3)], Settings(), torch.device("cpu")).steps(30, 30)
    frames = [(np.dstack([noise(30, 30)] * 3) * (4000 if i == 32 else 900)).astype(np.uint16) for i in range(50)]
    frames[40][0, 0, 0] += 1
    judgement = pipeline.judge(steps, iter(frames))
    assert (judgement.value_range, judgement.may_be_grey) == ((0, 4095), False)
    assert np.abs(pipeline.run(steps, frames[0], judgement=judgement) - (frames[0] / 2 + 4095 / 4)).max() <= 0.51
    assert np.abs(pipeline.run(steps, frames[0]) - (frames[0] / 2 + 1023 / 4)).max() <= 0.51


def test_judging_stops_at_the_first_colour_in_8_bits():
    steps, frames = Recipe.of([Affine(3, 3)], Settings(), torch.device("cpu")).steps(4, 4), iter(range(9))
    assert not pipeline.judge(steps, (np.full((4, 4, 3), (0, 0, i // 3), np.uint8) for i in frames)).may_be_grey
    assert next(frames) == 4
