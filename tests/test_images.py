import io
import struct
import zlib

import cv2
import imagecodecs
import numpy as np
import pillow_heif
import pytest
import skimage.data
import tifffile
from PIL import Image, ImageOps, PngImagePlugin

from crwkv_sr import images
from crwkv_sr.errors import InputError
from crwkv_sr.images.encoding import encode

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


def npy(array):
    file = io.BytesIO()
    np.save(file, array)
    return file.getvalue()


def heic(pixels, mode="RGB", **options):
    file = io.BytesIO()
    pillow_heif.encode(mode, pixels.shape[1::-1], pixels.tobytes(), file, enc_params={"preset": "ultrafast"}, **options)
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
    layout = {"photometric": "rgb" if channels > 2 else "minisblack", "extrasamples": [2] * (1 - channels % 2)}
    for pixels in RGBA[..., :channels], DEEP[..., :channels]:
        for options in (
            {},
            {"bigtiff": True, "byteorder": ">"},
            {"compression": "zstd", "tile": (16, 16)},
            {"compression": "lzma"},
            {"compression": "lzw", "predictor": True},
            {"compression": "packbits"},
        ):
            assert_decodes_to(tiff(pixels.squeeze(), **layout, **options), pixels)
        if channels > 1:
            assert_decodes_to(tiff(pixels.transpose(2, 0, 1), planarconfig="separate", **layout), pixels)


@pytest.mark.parametrize("dtype", ["u1", ">u2", "i2", "i4", "f4", "f8"])
@pytest.mark.parametrize("count", [2, 3, 4, 8])
def test_every_band_is_read_and_written_back_in_its_layout(dtype, count):
    pixels = np.dstack([DEEP, DEEP[::-1]])[..., :count].astype(dtype)
    planes, tags = pixels.transpose(2, 0, 1), {"photometric": "minisblack", "extratags": [(42113, "s", 0, "-99")]}
    for data, stored, read in [
        (tiff(pixels, planarconfig="contig", **tags), pixels, tifffile.imread),
        (tiff(planes, planarconfig="separate", **tags), planes, tifffile.imread),
        (npy(pixels), pixels, np.load),
        (npy(planes), planes, np.load),
    ]:
        picture = images.open_picture(data, "x")
        header, meta, found = picture.header, picture.metadata, images.upright(picture)
        np.testing.assert_array_equal(found, pixels.astype(dtype.lstrip(">")), strict=True)
        assert (header.channels, header.alpha, header.signed) == (count, False, "i" in dtype)
        written, lost = encode(found, header.format, meta)
        assert np.array_equal(read(io.BytesIO(written)), stored) and not lost
        assert images.open_picture(written, "x").metadata.nodata == (None if read is np.load else -99)
        if count != 3 or "i" in dtype:
            with pytest.raises(InputError, match="PNG cannot hold its"):
                encode(found, "PNG", meta)


def test_a_fourth_sample_is_alpha_unless_the_file_says_otherwise():
    for role, alpha in ("unassalpha", True), ("unspecified", False):
        picture = images.open_picture(tiff(DEEP, photometric="rgb", extrasamples=[role]), "x")
        again = images.open_picture(encode(picture.load(), "TIFF", picture.metadata)[0], "x")
        assert picture.header.alpha == again.header.alpha == alpha and np.array_equal(again.load(), DEEP)


def test_palettes_and_bilevel_images_are_expanded():
    palette = Image.fromarray(RGBA[..., :3]).quantize(16)
    assert_decodes_to(saved(palette, "BMP"), np.array(palette.convert("RGB")))
    alpha = images.decode(saved(palette, "PNG", transparency=3), "x")[..., 3]
    np.testing.assert_array_equal(alpha == 0, np.array(palette) == 3)
    bits = RGBA[..., 0] > 127
    assert_decodes_to(saved(Image.fromarray(bits), "PNG"), bits[..., None] * np.uint8(255))


@pytest.mark.parametrize("orientation", range(1, 9))
def test_orientation_is_applied(orientation):
    for kind in ("JPEG", "PNG", "WEBP", "TIFF", "AVIF"):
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
        ("values run from 0 to 255", tiff(RGBA[..., :3].astype(np.float32), photometric="rgb")),
        ("NaN", tiff(np.full((4, 4), np.nan, np.float32))),
        ("infinity", tiff(np.full((4, 4), np.inf, np.float32))),
        ("64-bit samples", tiff(DEEP[..., 0].astype(np.complex64))),
        ("holds object", npy(np.empty((4, 4), object))),
        ("of shape .2, 2, 2, 2.", npy(np.zeros((2, 2, 2, 2)))),
        ("CIELAB", tiff(RGBA[..., :3], photometric="cielab")),
        ("this kind of JPEG", bytes(imagecodecs.jpeg8_encode(DEEP[..., 0] >> 4, bitspersample=12))),
        ("several pages", saved(photo, "PNG", save_all=True, append_images=[photo.rotate(90)])),
        ("animated AVIF", saved(photo, "AVIF", save_all=True, append_images=[photo.rotate(90)], speed=10)),
        ("several pages", tiff(DEEP[..., :2].T, imagej=True, truncate=True)),
        ("several pages", saved(photo, "TIFF", save_all=True, append_images=[photo])),
        ("several pages", saved(photo, "WEBP", save_all=True, append_images=[photo.rotate(90)])),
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


PHOTO = skimage.data.astronaut()[:160, 100:300].copy()
WRITERS = {
    "lossy WebP": lambda pixels: saved(Image.fromarray(pixels), "WEBP"),
    "lossless WebP": lambda pixels: saved(Image.fromarray(pixels), "WEBP", lossless=True, method=0, quality=0),
    "WebP with EXIF": lambda pixels: saved(Image.fromarray(pixels), "WEBP", exif=turned(1).tobytes() + bytes(99)),
    "BMP": lambda pixels: saved(Image.fromarray(pixels), "BMP"),
    "grey BMP": lambda pixels: saved(Image.fromarray(pixels[:, 1:, 0]), "BMP"),
    "TIFF": tiff,
    "16-bit TIFF": lambda pixels: tiff(pixels * np.uint16(257), rowsperstrip=1),
    "planar TIFF": lambda pixels: tiff(pixels.transpose(2, 0, 1), photometric="rgb"),
    "tiled TIFF": lambda pixels: tiff(pixels[:, :192], tile=(16, 48)),
    **{name: lambda pixels, name=name: tiff(pixels, compression=name) for name in ("lzw", "packbits", "jpeg", "zlib")},
    "HEIC": lambda pixels: heic(pixels, exif=turned(1).tobytes() + bytes(99)),
    "AVIF": lambda pixels: saved(Image.fromarray(pixels), "AVIF", speed=10),
    "GIF": lambda pixels: saved(Image.fromarray(pixels).quantize(method=2), "GIF"),
    "JPEG 2000": lambda pixels: bytes(imagecodecs.jpeg2k_encode(pixels, 40)),
    "JPEG XL": lambda pixels: bytes(imagecodecs.jpegxl_encode(pixels, effort=1)),
    "npy": npy,
    "MPF": lambda pixels: saved(
        Image.fromarray(pixels), "MPO", save_all=True, append_images=[Image.new("L", (8, 8))], comment=b"\xff\xd9"
    ),
}
MARKED = ("lzw", "packbits", "jpeg", "zlib", "GIF", "JPEG 2000", "MPF")  # where zeros for the rest show too


@pytest.mark.parametrize("writer", WRITERS)
def test_a_file_is_refused_wherever_it_shows_that_it_is_cut_short(writer):
    data = WRITERS[writer](PHOTO)
    for length in (len(data) * 51 // 100, len(data) * 3 // 4 + 80):
        for cut in [data[:length]] + [data[:length].ljust(len(data), b"\0")] * (writer in MARKED):
            with pytest.raises(InputError, match="x: truncated"):
                images.decode(cut, "x")
    y, x = np.ogrid[:160, :200]
    for shown in (abs(y - 80) < 40) & (x >= 0), np.hypot(y - 80, x - 150) < 70, abs(y + x / 30 - 80) < 50, x + y < 0:
        assert images.decode(WRITERS[writer](PHOTO * shown[..., None]), "x").shape[0] == 160


def test_a_picture_that_ends_in_zeros_is_whole():
    data = WRITERS["BMP"](PHOTO)
    assert not images.decode(data[:50_000].ljust(len(data), b"\0"), "x")[:60].any()
    flat = np.zeros((700, 700, 3), np.uint8)
    flat[:160, :200] = PHOTO
    for data in WRITERS["lossy WebP"](flat), WRITERS["lossless WebP"](flat):
        assert data.endswith(bytes(32)) and images.decode(data, "x").shape == flat.shape


@pytest.mark.parametrize("bits", [1, 2, 4, 8])
def test_a_transparent_grey_becomes_alpha_at_any_depth(bits):
    grey = RGBA[..., 0] >> 8 - bits
    rows = np.packbits(np.unpackbits(grey[..., None], axis=2)[..., -bits:].reshape(40, -1), axis=1)
    head = chunk(b"IHDR", struct.pack(">IIB4x", 56, 40, bits)) + chunk(b"tRNS", b"\0\1")
    body = chunk(b"IDAT", zlib.compress(np.pad(rows, [(0, 0), (1, 0)]).tobytes())) + chunk(b"IEND", b"")
    expected = np.dstack([grey * (255 // (2**bits - 1)), (grey != 1) * np.uint8(255)])
    assert_decodes_to(b"\x89PNG\r\n\x1a\n" + head + body, expected)


@pytest.mark.parametrize(("header", "compression"), [(108, 3), (56, 3), (40, 6)])
def test_a_bmp_with_four_bits_a_channel_keeps_its_alpha(header, compression):
    head = struct.pack("<IiiHHI20x4I", header, 2, 2, 1, 16, compression, 0xF00, 0xF0, 0xF, 0xF000).ljust(header, b"\0")
    data = b"BM" + struct.pack("<I4xI", 22 + len(head), 14 + len(head)) + head + b"\x48\x72" * 4
    assert_decodes_to(data, np.full((2, 2, 4), (0x22, 0x44, 0x88, 0x77), np.uint8))


def test_megabytes_of_metadata_are_no_damage():
    text, xmp = PngImagePlugin.PngInfo(), "<li>xmp.did:0123</li>" * 100_000
    text.add_itxt("XML:com.adobe.xmp", xmp, zip=True)
    data = saved(Image.fromarray(RGBA), "PNG", pnginfo=text, icc_profile=bytes(2**21))
    assert_decodes_to(data, RGBA)
    np.testing.assert_array_equal(images.decode_top(data, "x", 3), RGBA[:3])
    meta = images.open_picture(data, "x").metadata
    assert (meta.xmp, meta.icc) == (xmp.encode(), bytes(2**21))


def test_previews_and_masks_are_not_pages():
    photo, visible = RGBA[..., :3], RGBA[..., 3] > 99
    preview = (photo[::4, ::4], {"subfiletype": 1})
    for pages, expected in [
        ([(photo, {}), preview], photo),
        ([preview, (photo, {})], photo),
        ([(photo, {}), (photo[::4, ::4], {})], photo),
        ([(preview[0], {"subfiletype": 1, "subifds": 1}), (photo, {})], photo),
        (
            [(photo, {}), (visible, {"subfiletype": 4, "photometric": "mask"})],
            np.dstack([photo, visible * np.uint8(255)]),
        ),
    ]:
        file = io.BytesIO()
        with tifffile.TiffWriter(file) as writer:
            for pixels, options in pages:
                writer.write(pixels, **options)
        assert_decodes_to(file.getvalue(), expected)


def test_a_small_page_is_never_dropped_in_silence():
    def opened(*steps):
        file = io.BytesIO()
        with tifffile.TiffWriter(file) as writer:
            for step in steps:
                writer.write(RGBA[::step, ::step, :3])
        return images.open_picture(file.getvalue(), "a.tif")

    assert [extra.label for extra in opened(1, 4).metadata.extras] == ["a smaller picture in the file"]
    assert opened(4, 1).header.frames == 2


def test_other_tiff_samples_come_out_as_viewers_show_them():
    grey = DEEP[..., :1]
    assert_decodes_to(tiff(grey[..., 0], photometric="miniswhite"), 65535 - grey)
    assert_decodes_to(tiff((DEEP[..., :3] / 65535).astype("f4"), photometric="rgb"), DEEP[..., :3])
    assert_decodes_to(tiff(grey[..., 0] >> 4, bitspersample=12), np.round((grey >> 4) / 4095 * 65535).astype("u2"))
    inks = np.uint8([[[0, 0, 0, 0], [255, 0, 51, 0], [0, 0, 0, 255], [0, 102, 0, 51]]])
    rgb = np.uint8([[[255, 255, 255], [0, 255, 204], [0, 0, 0], [204, 122, 204]]])
    assert_decodes_to(tiff(inks, photometric="separated"), rgb)
    flat = Image.new("CMYK", (8, 8), (0, 102, 0, 51))
    assert np.abs(images.decode(saved(flat, "JPEG", quality=100), "x") - rgb[0, 3].astype(int)).max() <= 1


def test_heic_and_avif_are_turned_once_and_keep_their_depth():
    def error(data, expected):
        pixels = images.decode(data, "x")
        assert (pixels.shape, pixels.dtype) == (expected.shape, expected.dtype)
        return np.abs(pixels.astype(int) - expected).mean() / np.iinfo(pixels.dtype).max

    assert error(heic(PHOTO, exif=turned(6).tobytes()), images.orient(PHOTO, 6)) < 0.02
    deep = np.dstack([PHOTO, PHOTO[::-1, :, 0]]) * np.uint16(257)
    assert error(heic(deep, "RGBA;16"), deep) < 0.02
    assert error(imagecodecs.avif_encode(deep >> 4, 90, speed=10, bitspersample=12), deep) < 0.02


def test_a_decoder_that_runs_out_of_memory_does_not_call_the_file_damaged(monkeypatch):
    def fail(error):
        def raise_it(*args, **kwargs):
            raise error

        return raise_it

    for error in MemoryError(), RuntimeError("insufficient memory"):
        monkeypatch.setattr(imagecodecs, "png_decode", fail(error))
        with pytest.raises(MemoryError, match="x: not enough memory"):
            images.decode(png16(DEEP), "x")
    monkeypatch.setattr(imagecodecs, "png_decode", fail(OSError("broken data stream")))  # as libjpeg puts it
    monkeypatch.setattr(np, "empty", fail(MemoryError()))
    with pytest.raises(MemoryError):
        images.decode(png16(DEEP), "x")
