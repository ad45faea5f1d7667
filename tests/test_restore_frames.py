"""Animations and stacks keep all but their pixels' size, and go through the models a few frames at a time."""

import io
import struct

import imagecodecs
import numpy as np
import pytest
import skimage.data
import tifffile
from picture_files import ICC, photo, resizer
from picture_files import restore as restore
from PIL import Image, ImageSequence

import crwkv_sr
from crwkv_sr import images
from crwkv_sr.archs import OmniRWKVSR
from crwkv_sr.errors import InputError
from crwkv_sr.images import png
from crwkv_sr.inference import frames

DURATIONS = [40, 120, 40, 1000]


def sprites():
    """A square that crosses a clear canvas, and stands still for one frame."""
    canvases = np.zeros((4, 24, 40, 4), np.uint8)
    for canvas, left in zip(canvases, (0, 12, 12, 24), strict=True):
        canvas[4:20, left : left + 16] = 200, 40, 10 * left, 255
    canvases[2, 0, 0] = 255  # or Pillow would merge the two
    return [Image.fromarray(canvas) for canvas in canvases]


def animated(path, pictures, **options):
    pictures[0].save(path, save_all=True, append_images=pictures[1:], lossless=True, **options)
    return path


def played(path):
    """By Pillow, and not by our own reader."""
    image = Image.open(path)
    shown = [(np.array(frame.convert("RGBA")), frame.info["duration"]) for frame in ImageSequence.Iterator(image)]
    return np.stack([pixels for pixels, _ in shown]), [time for _, time in shown], image.info.get("loop")


def decoded(data):
    return np.stack([pixels for pixels, _ in images.open_picture(data, "x").frames()])


@pytest.mark.parametrize("target", ["gif", "png", "webp"])
@pytest.mark.parametrize("suffix", ["gif", "png", "webp"])
def test_an_animation_keeps_its_timing_loop_and_transparency(restore, tmp_path, suffix, target):
    options = {"loop": 2, "disposal": 2} if suffix == "gif" else {"loop": 3}  # a GIF does not count the first play
    source = animated(tmp_path / f"a.{suffix}", sprites(), duration=DURATIONS, **options)
    pixels, durations, loop = played(restore(source, "--format", target, scale=2))
    assert (pixels.shape, durations, loop) == ((4, 48, 80, 4), DURATIONS, 3 - (target == "gif"))
    for frame, left in zip(pixels, (0, 12, 12, 24), strict=True):
        assert np.abs(frame[24, 2 * left + 16] - [200, 40, 10 * left, 255]).max() <= 1
        assert frame[24, (2 * left + 48) % 80, 3] == 0


@pytest.mark.parametrize(("options", "loop"), [({}, None), ({"loop": 0}, 0)])
def test_a_gif_plays_once_or_for_ever_as_before(restore, tmp_path, options, loop):
    pictures = [Image.fromarray(np.roll(photo(), shift, 1)).quantize(200) for shift in (0, 9)]
    source = animated(tmp_path / "a.gif", pictures, duration=70, **options)
    pixels, durations, found = played(restore(source))
    assert (durations, found) == ([70, 70], loop) and np.abs(pixels - played(source)[0].astype(int)).mean() < 1


def test_durations_are_rounded_without_drift(restore, tmp_path):
    source = animated(tmp_path / "a.png", sprites()[:3], duration=100 / 3)
    assert played(restore(source, "--format", "gif"))[1] == [30, 40, 30]


def test_a_gif_that_starts_opaque_may_become_transparent():
    pictures = [Image.new("RGBA", (40, 24), "blue"), sprites()[0]]
    data = animated(file := io.BytesIO(), pictures, format="GIF", disposal=2) and file.getvalue()
    assert np.array_equal(decoded(data)[..., 3], [np.array(picture)[..., 3] for picture in pictures])


def test_an_apng_blends_at_16_bits_and_passes_over_its_stand_in():
    def control(number, side, at, disposal, blends):
        return png.chunk(b"fcTL", struct.pack(">5I2H2B", number, side, side, at, at, 1, 10, disposal, blends))

    def coded(number, side, *colour):
        still = bytes(imagecodecs.png_encode(np.full((side, side, 4), colour, np.uint16)))
        return png.chunk(b"fdAT", number.to_bytes(4) + still[41:-16])

    stand_in = bytes(imagecodecs.png_encode(np.ones((4, 4, 4), np.uint16)))
    chunks = [stand_in[:33], png.chunk(b"acTL", struct.pack(">II", 3, 0)), stand_in[33:-12]]
    chunks += [control(0, 4, 0, 0, 0), coded(1, 4, 1001, 0, 0, 65535), control(2, 2, 1, 2, 1)]
    chunks += [coded(3, 2, 0, 4000, 0, 16384), control(4, 1, 0, 0, 0), coded(5, 1, 0, 0, 0, 0), stand_in[-12:]]
    shown = decoded(b"".join(chunks))
    assert shown[:, 1, 1].tolist() == [[1001, 0, 0, 65535], [751, 1000, 0, 65535], [1001, 0, 0, 65535]]
    assert shown[:, 0, 0, 3].tolist() == [65535, 65535, 0]


@pytest.mark.parametrize("suffix", ["png", "webp"])
def test_an_animation_keeps_its_profile_and_is_not_made_a_still(restore, tmp_path, suffix, capsys):
    source = animated(tmp_path / f"a.{suffix}", sprites(), duration=50, icc_profile=ICC)
    assert Image.open(restore(source)).info["icc_profile"] == ICC
    assert restore(source, "--format", "tif", code=1) is None
    assert "TIFF cannot hold its 4 frames; leave it as " in capsys.readouterr().err


VOLUME = (photo(1, np.uint16) // np.arange(1, 13, dtype=np.uint16)[:, None, None]).reshape(2, 3, 2, 24, 40)


@pytest.mark.parametrize("truncate", [False, True])
def test_an_imagej_stack_keeps_its_axes_and_has_smaller_pixels(restore, tmp_path, truncate):
    about = {"axes": "TZCYX", "unit": "um", "spacing": 3.5, "finterval": 0.25, "Labels": list("abcdefghijkl")}
    tifffile.imwrite(tmp_path / "a.tif", VOLUME, imagej=True, resolution=(4, 5), metadata=about, truncate=truncate)
    with tifffile.TiffFile(restore(tmp_path / "a.tif", scale=2)) as result:
        assert (result.series[0].axes, result.pages.first.resolution) == (about.pop("axes"), (8, 10))
        assert about.items() <= result.imagej_metadata.items()
        assert np.abs(result.asarray().reshape(2, 3, 2, 24, 2, 40, 2).mean((4, 6)) - VOLUME).mean() < 50


def test_an_ome_stack_keeps_its_axes_and_has_smaller_pixels(restore, tmp_path):
    about = {"axes": "TZCYX", "PhysicalSizeX": 0.5, "PhysicalSizeY": 0.25, "PhysicalSizeZ": 2, "Name": "Zelle"}
    tifffile.imwrite(tmp_path / "a.ome.tif", VOLUME, metadata=about)
    with tifffile.TiffFile(restore(tmp_path / "a.ome.tif", scale=2)) as result:
        assert (result.series[0].axes, result.asarray().shape) == ("TZCYX", (2, 3, 2, 48, 80))
        pixels = tifffile.xml2dict(result.ome_metadata)["OME"]["Image"]["Pixels"]
    assert [pixels[f"PhysicalSize{axis}"] for axis in "XYZ"] == [0.25, 0.125, 2]


def test_an_array_that_tifffile_saved_keeps_its_shape(restore, tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", VOLUME, photometric="minisblack")
    assert tifffile.imread(restore(tmp_path / "a.tif", scale=2)).shape == (2, 3, 2, 48, 80)


@pytest.mark.parametrize("options", [{}, {"imagej": True, "metadata": {"axes": "CYX"}}])
def test_a_network_of_bands_takes_pages_for_them(tmp_path, options):
    planes = VOLUME.reshape(12, 24, 40)[:8].astype(np.float32)
    net = OmniRWKVSR(in_chans=8, upscale=2, embed_dim=16, depths=(0,), bicubic_base=True, head_scale=0)
    expected = crwkv_sr.restore(net, planes.transpose(1, 2, 0))
    for array, order in [(planes, (2, 0, 1)), (planes.transpose(1, 2, 0), (0, 1, 2))][: 1 if options else 2]:
        tifffile.imwrite(tmp_path / "a.tif", array, **options)
        crwkv_sr.restore_file(net, tmp_path / "a.tif", tmp_path / "b.tif", overwrite=True)
        with tifffile.TiffFile(tmp_path / "b.tif") as result:
            assert np.array_equal(result.asarray(), expected.transpose(order))
            assert result.series[0].axes == ("CYX" if options else "QYX")


def test_bands_that_tifffile_saved_row_by_row_are_not_a_stack(restore, tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", VOLUME.reshape(12, 24, 40).transpose(1, 2, 0))
    assert tifffile.imread(restore(tmp_path / "a.tif", scale=2)).shape == (48, 80, 12)


def test_the_pages_of_a_scan_may_differ(restore, tmp_path):
    pages = [Image.fromarray(photo()), Image.fromarray(photo(1).T > 128), Image.fromarray(photo(4))]
    animated(tmp_path / "a.tif", pages, dpi=(300, 300), artist="Zoe")
    found = [
        (page.size, page.mode, page.info["dpi"], page.tag_v2[315])
        for page in ImageSequence.Iterator(Image.open(restore(tmp_path / "a.tif", scale=2)))
    ]
    assert found == [(*page, (600, 600), "Zoe") for page in [((80, 48), "RGB"), ((48, 80), "L"), ((80, 48), "RGBA")]]


@pytest.mark.parametrize(
    "options", [{}, {"truncate": True}, {"imagej": True}, {"imagej": True, "truncate": True}, {"compression": "zlib"}]
)
def test_a_stack_that_lacks_its_last_pages_is_refused(options):
    tifffile.imwrite(file := io.BytesIO(), VOLUME, **options)
    with pytest.raises(InputError, match="truncated"):
        decoded(file.getvalue()[: len(file.getvalue()) * 2 // 3])


def test_levels_and_colour_are_decided_once_for_the_file(monkeypatch):
    net, seen = resizer(), []
    net.register_forward_pre_hook(lambda _, given: seen.extend(given[0].amax((1, 2, 3)).tolist()))
    bright = photo(3, np.uint16) >> 5
    tifffile.imwrite(file := io.BytesIO(), [bright[..., [0, 0, 0]] // 8, bright], photometric="rgb")
    crwkv_sr.restore(net, file.getvalue())
    assert seen[0] / seen[1] == pytest.approx(bright[..., 0].max() // 8 / bright.max(), rel=0.01)  # on one scale


def test_frames_are_read_only_as_they_are_needed(monkeypatch):
    monkeypatch.setattr(frames, "_LOT_FRAMES", 2)
    data = animated(file := io.BytesIO(), sprites() * 5, format="PNG") and file.getvalue()
    decode, events = png._pixels, []
    monkeypatch.setattr(png, "_pixels", lambda bare: events.append(1) or decode(bare))
    monkeypatch.setattr(png, "write", lambda *given, write=png.write: events.append(-1) or write(*given))
    crwkv_sr.restore(resizer(), data)
    assert events.count(-1) == 20 and np.cumsum(events).max() <= 4


def test_a_still_scene_flickers_less_than_its_noise():
    scene = skimage.data.astronaut()[60:124, 180:244]
    noisy = np.clip(scene + np.random.default_rng(0).normal(0, 10, (4, *scene.shape)), 0, 255).astype(np.uint8)
    for kind in "GIF", "PNG":
        data = animated(file := io.BytesIO(), list(map(Image.fromarray, noisy)), format=kind) and file.getvalue()
        before, after = (decoded(each)[..., :3].std(0).mean() for each in (data, crwkv_sr.restore("denoise", data)))
        assert after < 0.7 * before
