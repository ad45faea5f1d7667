"""What `crwkv-sr restore` keeps of a file. The models only resize, so the pixels are known beforehand."""

import io
import struct

import cv2
import numpy as np
import pytest
import tifffile
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageCms, ImageOps, PngImagePlugin
from PIL.ExifTags import GPS, IFD
from PIL.ExifTags import Base as Tag

from crwkv_sr.archs import OmniRWKVSR
from crwkv_sr.cli import main
from crwkv_sr.images import read_image
from crwkv_sr.inference.encoding import encode
from crwkv_sr.inference.metadata import Metadata

ICC = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
XMP = '<x:xmpmeta xmlns:x="adobe:ns:meta/">Zoë</x:xmpmeta>'.encode()
ARTIST = "© Zoë 山田".encode()
TAGGED = ["jpg", "png", "webp", "tif"]


@pytest.fixture
def restore(tmp_path):
    def run(source, *flags, scale=1, code=0):
        net = OmniRWKVSR(upscale=scale, embed_dim=16, depths=(0,), bicubic_base=True, head_scale=0)
        torch.save(net.state_dict(), tmp_path / "net.pth")
        out = tmp_path / "out"
        assert main(["restore", str(source), "-o", str(out), "--model", str(tmp_path / "net.pth"), *flags]) == code
        return max(out.glob("*"), default=None)

    return run


def photo(channels=3, dtype=np.uint8):
    coarse = np.random.default_rng(0).random((2, 3, 4))
    return (cv2.resize(coarse, (40, 24))[..., :channels] * np.iinfo(dtype).max).astype(dtype).squeeze()


def camera_exif(orientation=1):
    exif = Image.Exif()
    exif.update({Tag.Make: "Acme", Tag.Artist: ARTIST, Tag.Orientation: orientation})
    exif[IFD.Exif] = {
        Tag.ISOSpeedRatings: 6400,
        Tag.ExifImageWidth: 40,
        Tag.ExifImageHeight: 24,
        Tag.MakerNote: b"note!",
    }
    exif[IFD.GPSInfo] = {GPS.GPSLatitudeRef: "N"}
    return exif.tobytes()


def shown(path):
    with open(path, "rb") as file:  # given a path, Pillow maps an uncompressed TIFF and turns it wrongly
        return np.asarray(ImageOps.exif_transpose(Image.open(file))).astype(int)


@pytest.mark.parametrize("source_format", TAGGED)
@pytest.mark.parametrize("target_format", TAGGED)
def test_metadata_is_kept_within_and_between_formats(restore, tmp_path, source_format, target_format):
    text = PngImagePlugin.PngInfo()
    text.add_itxt("XML:com.adobe.xmp", XMP.decode())
    exif = Image.Exif()
    exif.load(camera_exif(6))
    exif[Tag.Artist] = ARTIST
    if source_format == "tif":
        exif[Tag.XMLPacket] = XMP
    source = tmp_path / f"a.{source_format}"
    Image.fromarray(photo()).save(source, exif=exif, icc_profile=ICC, xmp=XMP, pnginfo=text)
    result = restore(source, "--format", target_format, scale=2)
    image = Image.open(result)
    assert (result.name, image.format) == (f"a.{target_format}", Image.registered_extensions()[result.suffix])
    assert (image.info["icc_profile"], image.info["xmp"]) == (ICC, XMP)
    exif = image.getexif()
    assert (exif[Tag.Make], exif[Tag.Orientation], exif[Tag.Artist].encode("latin-1")) == ("Acme", 6, ARTIST)
    expected = {Tag.ISOSpeedRatings: 6400, Tag.ExifImageWidth: 80, Tag.ExifImageHeight: 48, Tag.MakerNote: b"note!"}
    assert exif.get_ifd(IFD.Exif) == expected
    assert exif.get_ifd(IFD.GPSInfo) == {GPS.GPSLatitudeRef: "N"}
    assert shown(result).shape == (80, 48, 3)


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize(("suffix", "flags"), [*((suffix, []) for suffix in TAGGED), ("jpg", ["--format", "bmp"])])
def test_every_orientation_shows_as_before(restore, tmp_path, suffix, flags, orientation):
    source = tmp_path / f"a.{suffix}"
    Image.fromarray(photo()).save(source, exif=camera_exif(orientation))
    result = restore(source, *flags)
    assert np.abs(shown(result) - shown(source)).mean() < 3
    assert Image.open(result).getexif().get(Tag.Orientation) == (None if flags else orientation)


@pytest.mark.parametrize("mode", ["L", "LA", "RGB", "RGBA"])
@pytest.mark.parametrize("suffix", ["png", "tif", "webp"])
def test_lossless_files_stay_lossless_and_keep_their_channels(restore, tmp_path, suffix, mode):
    source = tmp_path / f"a.{suffix}"
    Image.fromarray(photo(len(mode))).save(source, lossless=True)
    assert np.array_equal(shown(restore(source)), shown(source))


@pytest.mark.parametrize("channels", [1, 2, 3, 4])
def test_16_bit_png(restore, tmp_path, channels):
    pixels, source = np.atleast_3d(photo(channels, np.uint16)), tmp_path / "a.png"
    source.write_bytes(encode(pixels, "PNG", Metadata(icc=ICC, exif=camera_exif()[6:])))
    result = restore(source)
    as_opencv = pixels[..., ([0], [0, 0, 0, 1], [2, 1, 0], [2, 1, 0, 3])[channels - 1]].squeeze()
    assert np.array_equal(cv2.imread(result, cv2.IMREAD_UNCHANGED), as_opencv)
    image = Image.open(result)
    assert (read_image(result).shape, image.info["icc_profile"], image.getexif()[Tag.Make]) == (
        pixels.shape,
        ICC,
        "Acme",
    )


@pytest.mark.parametrize("channels", [1, 3, 4])
@pytest.mark.parametrize("layout", [{}, {"byteorder": ">"}, {"bigtiff": True, "tile": (16, 16), "compression": "zlib"}])
def test_16_bit_tiff(restore, tmp_path, channels, layout):
    pixels, source = photo(channels, np.uint16), tmp_path / "a.TIFF"
    tifffile.imwrite(source, pixels, iccprofile=ICC, software="Scanner", resolution=(600, 600), **layout)
    with tifffile.TiffFile(restore(source)) as result:
        page = result.pages.first
        assert np.array_equal(result.asarray(), pixels)
        assert (page.iccprofile, page.software, page.resolution, page.description) == (ICC, "Scanner", (600, 600), "")


def test_a_tiff_of_many_strips():
    pixels = np.random.default_rng(0).integers(0, 65536, (300, 400, 3), np.uint16)
    assert np.array_equal(tifffile.imread(io.BytesIO(encode(pixels, "TIFF", Metadata()))), pixels)


def test_16_bits_are_rounded_to_8_only_for_a_format_that_needs_it(restore, tmp_path):
    cv2.imwrite(tmp_path / "a.png", photo(1, np.uint16))
    assert np.array_equal(shown(restore(tmp_path / "a.png", "--format", "bmp")), np.round(photo(1, np.uint16) / 257))


def test_bmp_keeps_alpha(restore, tmp_path):
    cv2.imwrite(tmp_path / "a.bmp", photo(4))
    assert np.array_equal(cv2.imread(restore(tmp_path / "a.bmp"), cv2.IMREAD_UNCHANGED), photo(4))


def test_a_palette_with_transparency_becomes_rgba(restore, tmp_path):
    Image.fromarray(photo()).quantize(16).save(tmp_path / "a.png", transparency=3)
    assert np.array_equal(shown(restore(tmp_path / "a.png")), Image.open(tmp_path / "a.png").convert("RGBA"))


def test_a_phones_jpeg_gives_its_main_picture_at_high_quality(restore, tmp_path):
    source, gain_map = tmp_path / "IMG_0001.JPG", Image.new("L", (10, 6))
    Image.fromarray(photo()).save(source, "MPO", save_all=True, append_images=[gain_map], exif=camera_exif(8))
    result = restore(source)
    image = Image.open(result)
    assert (result.name, image.format, image.size) == (source.name, "JPEG", (40, 24))
    assert image.info["exif"] == Image.open(source).info["exif"]
    assert max(image.quantization[0]) <= 12 and {layer[1:3] for layer in image.layer} == {(1, 1)}


def test_an_editors_jpeg_keeps_its_captions_and_a_long_profile(restore, tmp_path):
    iptc = b"Photoshop 3.0\0008BIM\4\4\0\0\0\0\0\x08\x1c\2\x78\0\3Hi!"
    tags = {"comment": ARTIST, "dpi": (300, 300), "icc_profile": ICC * 200}
    extra = struct.pack(">HH", 0xFFED, len(iptc) + 2) + iptc
    Image.fromarray(photo(1)).save(tmp_path / "a.jpeg", progressive=True, extra=extra, **tags)
    image = Image.open(restore(tmp_path / "a.jpeg"))
    assert (image.mode, image.app["APP13"], {name: image.info[name] for name in tags}) == ("L", iptc, tags)


def test_png_keeps_text_gamma_and_resolution(restore, tmp_path):
    chunks = PngImagePlugin.PngInfo()
    chunks.add_itxt("Title", "山", zip=True)
    chunks.add(b"gAMA", struct.pack(">I", 100_000))
    Image.fromarray(photo()).save(tmp_path / "a.png", pnginfo=chunks, dpi=(144, 144))
    assert Image.open(restore(tmp_path / "a.png")).info == Image.open(tmp_path / "a.png").info


def test_a_misnamed_download_keeps_its_name_and_true_format(restore, tmp_path):
    Image.fromarray(photo()).save(tmp_path / "a.jpg", "WEBP")
    result = restore(tmp_path / "a.jpg")
    assert (result.name, Image.open(result).format) == ("a.jpg", "WEBP")


def test_jpeg_takes_a_screenshot_but_not_real_transparency(restore, tmp_path, capsys):
    Image.fromarray(photo(4)).save(tmp_path / "logo.png")
    assert restore(tmp_path / "logo.png", "--format", "jpg", code=1) is None
    assert "logo.png: JPEG cannot hold its transparency" in capsys.readouterr().err
    Image.fromarray(photo()).convert("RGBA").save(tmp_path / "screen.png")
    assert np.abs(shown(restore(tmp_path / "screen.png", "--format", "jpg")) - photo()).mean() < 2


def test_the_comparison_has_the_upright_input_on_the_left(restore, tmp_path):
    Image.fromarray(photo()).save(tmp_path / "a.png", exif=camera_exif(6))
    picture = restore(tmp_path / "a.png", "--compare", scale=2)
    left, right = np.hsplit(shown(picture), 2)
    assert picture.name == "a.png.compare.png" and np.array_equal(right, shown(tmp_path / "out/a.png"))
    assert np.abs(left - right).max() <= 1


@settings(max_examples=150, derandomize=True, deadline=None)
@given(st.dictionaries(st.integers(0, 170), st.integers(0, 255), max_size=8), st.integers(1, 200))
def test_damaged_exif_never_costs_the_picture(changes, length):
    block = bytes(changes.get(i, byte) for i, byte in enumerate(camera_exif()[6:]))[:length]
    assert np.array_equal(tifffile.imread(io.BytesIO(encode(photo(), "TIFF", Metadata(exif=block)))), photo())
