import io
import struct
import zlib

import cv2
import numpy as np
import pytest
import tifffile
from PIL import Image, ImageOps

from crwkv_sr import images
from crwkv_sr.errors import InputError

RGBA = np.random.default_rng(0).integers(0, 256, (40, 56, 4), dtype=np.uint8)
DEEP = np.random.default_rng(1).integers(0, 65536, (40, 56, 4), dtype=np.uint16)


def saved(image, kind, **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def tiff(pixels, **options):
    file = io.BytesIO()
    tifffile.imwrite(file, pixels, **options)
    return file.getvalue()


def chunk(kind, body):
    return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))


def png16(pixels, size=None, trailer=b""):
    height, width = size or pixels.shape[:2]
    head = struct.pack(">IIBBBBB", width, height, 16, (0, 4, 2, 6)[pixels.shape[2] - 1], 0, 0, 0)
    rows = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in pixels))
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", head) + chunk(b"IDAT", rows) + trailer + chunk(b"IEND", b"")


def turned(orientation):
    exif = Image.Exif()
    exif[274] = orientation
    return exif


def assert_decodes_to(data, expected):
    pixels, header = images.decode(data, "x"), images.probe(data, "x")
    np.testing.assert_array_equal(pixels, expected, strict=True)
    assert (header.height, header.width, header.channels, header.bits) == (*pixels.shape, 8 * pixels.itemsize)


@pytest.mark.parametrize("channels", [1, 2, 3, 4])
def test_channels_and_depth_are_kept(channels):
    for kind in ("PNG", "TIFF"):
        assert_decodes_to(saved(Image.fromarray(RGBA[..., :channels].squeeze()), kind), RGBA[..., :channels])
    assert_decodes_to(png16(DEEP[..., :channels]), DEEP[..., :channels])
    if channels != 2:
        for options in ({}, {"bigtiff": True}, {"byteorder": ">"}):
            assert_decodes_to(tiff(DEEP[..., :channels].squeeze(), **options), DEEP[..., :channels])


def test_palettes_and_bilevel_images_are_expanded():
    palette = Image.fromarray(RGBA[..., :3]).quantize(16)
    assert_decodes_to(saved(palette, "BMP"), np.array(palette.convert("RGB")))
    alpha = images.decode(saved(palette, "PNG", transparency=3), "x")[..., 3]
    np.testing.assert_array_equal(alpha == 0, np.array(palette) == 3)
    bits = RGBA[..., 0] > 127
    assert_decodes_to(saved(Image.fromarray(bits), "PNG"), bits[..., None] * np.uint8(255))


@pytest.mark.parametrize("orientation", range(1, 9))
def test_orientation_is_applied(orientation):
    for kind in ("JPEG", "PNG", "WEBP", "TIFF"):
        data = saved(Image.fromarray(RGBA[..., :3]), kind, exif=turned(orientation))
        assert_decodes_to(data, np.array(ImageOps.exif_transpose(Image.open(io.BytesIO(data)))))
    upright = images.orient(DEEP[..., :3], orientation)
    assert_decodes_to(tiff(DEEP[..., :3], extratags=[(274, "H", 1, orientation)]), upright)
    assert_decodes_to(png16(DEEP[..., :3], trailer=chunk(b"eXIf", turned(orientation).tobytes()[6:])), upright)


def test_the_top_of_an_image_can_be_decoded_alone():
    photo = Image.fromarray(RGBA)
    np.testing.assert_array_equal(images.decode_top(saved(photo, "PNG"), "x", 7), RGBA[:7])
    np.testing.assert_array_equal(images.decode_top(saved(photo, "PNG"), "x", 300), RGBA)
    for data in (saved(photo, "PNG", exif=turned(3)), saved(photo, "TIFF"), png16(DEEP)):
        np.testing.assert_array_equal(images.decode_top(data, "x", 7)[:7], images.decode(data, "x")[:7])


def test_premultiplied_alpha_is_undone():
    stored = np.full((4, 4, 4), (1000, 2000, 3000, 13107), np.uint16)
    assert_decodes_to(tiff(stored, extrasamples=["assocalpha"]), stored * np.uint16([5, 5, 5, 1]))


def test_a_phone_jpeg_with_a_second_picture_inside_is_one_image():
    photo = Image.fromarray(RGBA[..., :3])
    data = saved(photo, "MPO", save_all=True, append_images=[photo.resize((8, 8))])
    assert_decodes_to(data, images.decode(saved(photo, "JPEG"), "x"))


@pytest.mark.parametrize("suffix", [".png", ".jpg", ".webp", ".tif", ".bmp", "16.png", "16.tif"])
def test_a_truncated_file_is_named(suffix):
    data = cv2.imencode(suffix.removeprefix("16"), (DEEP if "16" in suffix else RGBA)[..., :3])[1].tobytes()
    for length in (0, 3, 20, len(data) // 2, len(data) * 9 // 10):
        with pytest.raises(InputError, match=r"^cut\.img: .*damaged"):
            images.decode(data[:length], "cut.img")
        with pytest.raises(InputError, match=r"^cut\.img: .*damaged"):
            images.verify(data[:length], "cut.img")
    images.verify(data, "whole.img")


def test_unsupported_files_are_refused_with_the_cause():
    photo = Image.fromarray(RGBA[..., :3])
    for cause, data in [
        ("floating-point", tiff(RGBA[..., :3].astype(np.float32), photometric="rgb")),
        ("signed", tiff(DEEP[..., 0].astype(np.int16))),
        ("separate planes", tiff(DEEP[..., :3].transpose(2, 0, 1), photometric="rgb", planarconfig="separate")),
        ("grey with alpha", tiff(DEEP[..., :2], photometric="minisblack", extrasamples=["unassalpha"])),
        ("several pages", saved(photo, "TIFF", save_all=True, append_images=[photo])),
        ("several pages", saved(photo, "WEBP", save_all=True, append_images=[photo.rotate(90)])),
        ("CMYK", saved(photo.convert("CMYK"), "JPEG")),
        ("limit of 500 megapixels", png16(DEEP, size=(30000, 30000))),
    ]:
        with pytest.raises(InputError, match=cause):
            images.decode(data, "x")


def test_the_largest_cameras_pass_and_pillows_own_limit_is_left_alone():
    limit = Image.MAX_IMAGE_PIXELS
    assert images.probe(png16(DEEP, size=(17000, 23000)), "x").width == 23000
    assert limit == Image.MAX_IMAGE_PIXELS


def test_the_walker_skips_strays_and_survives_a_loop(tmp_path):
    wanted = ["B.JPG", "a.1.png", "sub/写真 é.Tiff"]
    for name in [*wanted, "Thumbs.db", "._a.png", ".git/x.png", "__MACOSX/x.png", "notes.txt"]:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "sub/up").symlink_to(tmp_path)
    assert images.find_images(tmp_path) == [tmp_path / name for name in wanted]
    with pytest.raises(InputError, match="no such folder"):
        images.find_images(tmp_path / "absent")


@pytest.mark.parametrize("channels", [1, 3])
def test_a_transparent_colour_becomes_alpha_at_16_bits(channels):
    colour = DEEP[..., :channels]
    data = png16(colour)
    alpha = np.full(colour.shape[:2], 65535, np.uint16)
    alpha[2, 3] = 0
    keyed = data[:33] + chunk(b"tRNS", colour[2, 3].astype(">u2").tobytes()) + data[33:]
    assert_decodes_to(keyed, np.dstack([colour, alpha]))


@pytest.mark.parametrize("kind", ["JPEG", "PNG"])
def test_a_half_copied_file_of_full_length_is_refused(kind):
    photo = Image.fromarray(RGBA[..., :3])
    thumbnail = b"Exif\0\0" + saved(photo.resize((8, 8)), "JPEG")  # whose end is not the picture's
    data = saved(photo, kind, exif=thumbnail)
    assert images.decode(data + b"a motion clip", "x").shape == (40, 56, 3)
    with pytest.raises(InputError, match="x: truncated"):
        images.decode(data[:-300].ljust(len(data), b"\0"), "x")
