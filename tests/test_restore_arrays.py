import numpy as np
import pytest
import torch

import crwkv_sr
from crwkv_sr.archs import CRWKV, OmniRWKVSR
from crwkv_sr.errors import InputError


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


def test_a_dark_16_bit_image_is_not_taken_for_8_bit():
    image = (noise(6, 6, 3) * 255).astype(np.uint16)
    expected = crwkv_sr.restore(enlarger(), image / 65535) * 65535
    assert np.abs(crwkv_sr.restore(enlarger(), image) - expected).max() <= 0.51


def test_a_black_and_white_photo_in_rgb_is_not_tinted():
    grey = noise(9, 9)
    result = crwkv_sr.restore(enlarger(), np.dstack([grey] * 3))
    assert np.array_equal(result, np.dstack([crwkv_sr.restore(enlarger(), grey)] * 3))


def test_a_cut_out_gets_no_dark_fringe():
    logo = np.zeros((12, 15, 4), np.uint8)
    logo[3:8, 2:9] = 250, 200, 40, 255
    result = crwkv_sr.restore(enlarger(), logo)
    assert result[0, 0, 3] == 0 and result[10, 10, 3] == 255
    assert np.abs(result[result[..., 3] > 0][:, :3] - [250, 200, 40]).max() <= 1


def test_views_and_read_only_arrays_are_taken():
    image = noise(8, 9, 3)[::-1, :, ::-1]
    image.flags.writeable = False
    assert np.array_equal(crwkv_sr.restore(enlarger(), image), crwkv_sr.restore(enlarger(), image.copy()))


def test_tiles_are_close_to_the_whole_image_and_counted():
    image, calls = noise(70, 100, 3), []
    tiles = crwkv_sr.restore(enlarger(), image, tile=48, progress=lambda *call: calls.append(call))
    assert 0 < np.abs(tiles - crwkv_sr.restore(enlarger(), image, tile=0)).max() < 1 / 255
    assert calls == [(i + 1, 6) for i in range(6)]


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
        (noise(8, 8) * 255, "0..1"),
        (noise(8, 8) * np.nan, "0..1"),
        (np.zeros((8, 8), np.int64), "int64"),
        (torch.zeros(8, 8), "NumPy array"),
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
