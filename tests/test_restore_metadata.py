"""What `crwkv-sr restore` keeps of a file's metadata, and how it names the rest."""

import io
import struct

import imagecodecs
import numpy as np
import pillow_heif
import pytest
import tifffile
from hypothesis import given, settings
from hypothesis import strategies as st
from picture_files import ALL, ARTIST, GREY_ICC, ICC, camera_exif, made, photo, shown
from picture_files import restore as restore
from PIL import Image, ImageCms, ImageOps, IptcImagePlugin, PngImagePlugin
from PIL.ExifTags import GPS, IFD
from PIL.ExifTags import Base as Tag

from crwkv_sr.images import boxes, open_picture, read_image
from crwkv_sr.images.encoding import encode
from crwkv_sr.images.picture import Metadata

XMP = '<x:xmpmeta xmlns:x="adobe:ns:meta/">Zoë</x:xmpmeta>'.encode()
TAGGED = ["jpg", "png", "webp", "tif"]
IPTC = b"\x1c\2\x78\0\3Hi!"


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
    turn, *size = (1, 48, 80) if target_format == "webp" != source_format else (6, 80, 48)  # browsers turn no WebP
    assert (exif[Tag.Make], exif[Tag.Orientation], exif[Tag.Artist].encode("latin-1")) == ("Acme", turn, ARTIST)
    expected = {Tag.ISOSpeedRatings: 6400, Tag.MakerNote: b"note!"}
    expected[Tag.ExifImageWidth], expected[Tag.ExifImageHeight] = size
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


def test_an_editors_jpeg_keeps_its_captions_and_a_long_profile(restore, tmp_path):
    iptc = b"Photoshop 3.0\0008BIM\4\4\0\0\0\0\0\x08\x1c\2\x78\0\3Hi!"
    tags = {"comment": ARTIST, "dpi": (300, 300), "icc_profile": GREY_ICC * 400}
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


def test_a_png_caption_stays_text_whatever_its_keyword(restore, tmp_path):
    chunks, words = PngImagePlugin.PngInfo(), ("dpi", "gamma", "xmp", "transparency", "icc_profile")
    for word in words:
        chunks.add_text(word, "300")
    Image.fromarray(photo()).save(tmp_path / "a.png", pnginfo=chunks)
    result = Image.open(restore(tmp_path / "a.png"))
    assert (result.mode, result.text) == ("RGB", dict.fromkeys(words, "300"))


def test_a_grey_profile_is_not_put_on_pixels_that_become_rgb(restore, tmp_path, capsys):
    result = restore(made(tmp_path, "png", photo(1)[..., None], icc=GREY_ICC), "--format", "webp")
    assert "icc_profile" not in Image.open(result).info
    linear = made(tmp_path, "png", photo(1)[..., None], icc=imagecodecs.cms_profile("gray", gamma=1))
    assert restore(linear, "--format", "webp", code=1) is None and "colour profile" in capsys.readouterr().err


@settings(max_examples=150, derandomize=True, deadline=None)
@given(st.dictionaries(st.integers(0, 170), st.integers(0, 255), max_size=8), st.integers(1, 200))
def test_damaged_exif_never_costs_the_picture(changes, length):
    block = bytes(changes.get(i, byte) for i, byte in enumerate(camera_exif()[6:]))[:length]
    assert np.array_equal(tifffile.imread(io.BytesIO(encode(photo(), "TIFF", Metadata(exif=block))[0])), photo())


def opened(path):
    """By Pillow or libheif, and not by our own reader."""
    return pillow_heif.open_heif(path).to_pillow() if path.suffix == ".heic" else Image.open(path)


@pytest.mark.parametrize("pair", ["heic heic", "heic jpg", "jpg heic", "avif avif", "avif png", "tif avif"])
def test_heic_and_avif_keep_the_picture_and_its_metadata(restore, tmp_path, pair):
    source_format, target_format = pair.split()
    source = made(tmp_path, source_format, orientation=6, exif=camera_exif(6)[6:], icc=ICC, xmp=XMP)
    image = opened(restore(source, "--format", target_format, scale=2))
    exif = image.getexif()
    assert (image.info["icc_profile"], image.info["xmp"], exif[Tag.Artist].encode("latin-1")) == (ICC, XMP, ARTIST)
    assert exif.get_ifd(IFD.GPSInfo) == {GPS.GPSLatitudeRef: "N"}
    small = ImageOps.exif_transpose(image).reduce(2)
    assert np.abs(np.asarray(small).astype(int) - photo()).mean() < 4


def stated_dpi(path):
    image = opened(path)
    exif = image.getexif()
    if path.suffix in (".png", ".bmp") or image.info.get("jfif_unit"):
        return image.info.get("dpi")
    if per_inch := {2: 1.0, 3: 2.54}.get(exif.get(Tag.ResolutionUnit)):
        return exif[Tag.XResolution] * per_inch, exif[Tag.YResolution] * per_inch
    return None


@pytest.mark.parametrize("target", ALL)
def test_resolution_goes_from_any_format_to_any_other_and_is_never_made_up(restore, tmp_path, target):
    image, exif = Image.fromarray(photo()), Image.Exif()
    exif.update({Tag.XResolution: 300, Tag.YResolution: 150, Tag.ResolutionUnit: 2})
    for name, options in [
        *((f"a.{suffix}", {"dpi": (300, 150)}) for suffix in ("jpg", "png", "bmp", "tif")),
        *((f"a.{suffix}", {"exif": exif}) for suffix in ("jpg", "webp")),
        ("a.tif", {"x_resolution": 300 / 2.54, "y_resolution": 150 / 2.54, "resolution_unit": 3}),
    ]:
        image.save(tmp_path / name, **options)
        assert stated_dpi(restore(tmp_path / name, "--format", target)) == pytest.approx((300, 150), abs=0.015), name
    image.save(tmp_path / "a.tif", dpi=(72.25, 72.25))
    assert stated_dpi(restore(tmp_path / "a.tif", "--format", target)) == pytest.approx((72.25, 72.25), abs=0.015)
    tifffile.imwrite(tmp_path / "a.tif", photo())
    assert stated_dpi(restore(tmp_path / "a.tif", "--format", target)) in (None, (0, 0))


def test_resolution_turns_with_a_picture_that_is_stored_upright(restore, tmp_path):
    source = made(tmp_path, "png", photo(4), orientation=6, dpi=(300, 150))
    assert stated_dpi(restore(source, "--format", "bmp")) == pytest.approx((150, 300), abs=0.015)


@pytest.mark.parametrize("pair", ["jpg tif", "tif jpg", "jpg heic", "heic jpg"])
def test_iptc_goes_between_the_formats_that_have_it(restore, tmp_path, pair):
    result = restore(made(tmp_path, pair.split()[0], iptc=IPTC), "--format", pair.split()[1])
    assert open_picture(result.read_bytes(), "").metadata.iptc == IPTC
    assert result.suffix == ".heic" or IptcImagePlugin.getiptcinfo(Image.open(result))[2, 120] in (b"Hi!", [b"Hi!"])


@pytest.mark.parametrize("suffix", ALL)
def test_stripping_leaves_the_look_and_nothing_else(restore, tmp_path, suffix):
    source, tags = tmp_path / "a.jpg", {"icc_profile": ICC, "xmp": XMP, "comment": b"Hi!", "dpi": (300, 300)}
    Image.fromarray(photo()).save(source, exif=camera_exif(6), **tags)
    result = restore(restore(source, "--format", suffix).rename(tmp_path / f"b.{suffix}"), "--strip-metadata")
    image = opened(result)
    assert not [word for word in (b"Acme", "Zoë".encode(), b"Hi!", b"note!", b"net.pth") if word in result.read_bytes()]
    assert not image.getexif().keys() & {Tag.Orientation, IFD.Exif, IFD.GPSInfo}
    assert np.abs(np.asarray(image) - shown(source)).mean() < 4
    assert image.info.get("icc_profile") == (None if suffix == "bmp" else ICC)
    assert stated_dpi(result) == pytest.approx((300, 300), abs=0.015)


def test_whatever_is_not_carried_over_is_named(restore, tmp_path, capsys):
    def lost(source, *flags):
        restore(source, *flags)
        return capsys.readouterr().err.partition("not carried over: ")[2].partition("\n")[0]

    image, source = Image.fromarray(photo()), tmp_path / "a.jpg"
    image.save(source, exif=camera_exif(), icc_profile=ICC, xmp=XMP, comment="Hi!", dpi=(72, 72))
    assert lost(source) == ""
    assert lost(source, "--format", "png") == "JPEG comment"
    assert lost(source, "--format", "bmp") == "JPEG comment; EXIF; XMP"
    tifffile.imwrite(tmp_path / "a.tif", photo(3, np.uint16), extratags=[(33550, "d", 3, (1, 1, 0))])
    assert lost(tmp_path / "a.tif", "--format", "jpg") == "GeoTIFF tags; bits beyond 8"
    image.save(source, extra=b"\xff\xe1\0\7FLIR\0")
    assert lost(source) == "a maker's own JPEG segments"
    image.convert("CMYK").save(source)
    assert lost(source).startswith("CMYK")

    kept = b'<rdf:Description xmp:Rating="5" tiff:ImageWidth="%d"%s><dc:title>Zoe</dc:title>%s</rdf:Description>'
    packet = kept % (
        40,
        b' hdrgm:Version="1.0" GCamera:MotionPhoto="1"',
        b"<Container:Directory>..</Container:Directory>",
    )
    image.save(source, "MPO", save_all=True, append_images=[image], xmp=packet)
    assert "gain map; motion clip" in lost(source) and "gain map" in lost(source, "--strip-metadata")
    assert Image.open(restore(source, scale=2)).info["xmp"] == kept % (80, b"", b"")

    capsys.readouterr()
    long = made(tmp_path, "png", exif=camera_exif()[6:] + bytes(70_000), xmp=XMP * 2000)
    assert lost(long, "--format", "jpg") == "EXIF's thumbnail and maker notes; XMP of over 64 KB"
    assert Image.open(tmp_path / "out/a.jpg").getexif().get_ifd(IFD.Exif)[Tag.ISOSpeedRatings] == 6400


def in_srgb(path):
    image = Image.open(path)
    profiles = io.BytesIO(image.info["icc_profile"]), io.BytesIO(ICC)
    return ImageCms.profileToProfile(image, *profiles, outputMode="RGB").getpixel((0, 0))


def test_a_colour_space_that_was_stated_without_a_profile_gets_one(restore, tmp_path):
    flat = np.full((16, 16, 3), (200, 100, 50), np.uint8)
    display_p3 = made(tmp_path, "heic", flat, cicp=(12, 13))
    assert in_srgb(restore(display_p3, "--format", "jpg")) == pytest.approx((215, 93, 31), abs=4)
    linear = PngImagePlugin.PngInfo()
    linear.add(b"gAMA", struct.pack(">I", 100_000))
    Image.fromarray(flat).save(tmp_path / "a.png", pnginfo=linear)
    assert in_srgb(restore(tmp_path / "a.png", "--format", "tif")) == pytest.approx((229, 168, 122), abs=1)
    Image.fromarray(flat[..., 1]).save(tmp_path / "a.png", pnginfo=linear)
    for suffix in "tif", "webp":
        assert in_srgb(restore(tmp_path / "a.png", "--format", suffix)) == pytest.approx((168, 168, 168), abs=1)


@pytest.mark.parametrize("flags", [["--strip-metadata"], ["--format", "png"], ["--format", "avif"]])
def test_adobe_rgb_that_only_exif_states_gets_a_profile(restore, tmp_path, flags):
    exif = Image.Exif()
    exif[IFD.Exif] = {Tag.ColorSpace: 0xFFFF, IFD.Interop: {1: "R03"}}
    Image.new("RGB", (16, 16), (200, 100, 50)).save(tmp_path / "a.jpg", exif=exif)
    assert in_srgb(restore(tmp_path / "a.jpg", *flags)) == pytest.approx((227, 100, 42), abs=3)
    assert restore(tmp_path / "a.jpg", "--format", "bmp", code=1) is None


def test_curves_and_ranges_are_carried_over_or_refused(restore, tmp_path, capsys):
    def stated(source, suffix):
        return open_picture(restore(source, "--format", suffix).read_bytes(), "").metadata

    flat, source = np.full((16, 16, 3), 128, np.uint8), tmp_path / "b.avif"
    source.write_bytes(imagecodecs.avif_encode(flat, 100, primaries=9, transfer=16))
    assert stated(source, "avif").cicp == (9, 16)
    source.write_bytes(imagecodecs.avif_encode(flat, 100, primaries=1, transfer=5))  # a gamma of 2.8
    assert in_srgb(restore(source, "--format", "jpg")) == pytest.approx((106, 106, 106), abs=1)
    assert stated(made(tmp_path, "png", photo(3, np.uint16), cicp=(9, 16), icc=ICC), "heic").cicp == (9, 16)
    assert "not carried over: bits beyond 10" in capsys.readouterr().err
    narrow = made(tmp_path, "png", cicp=(1, 13), narrow=True)
    assert stated(narrow, "png").narrow and restore(narrow, "--format", "heic", code=1) is None
    assert restore(made(tmp_path, "png", cicp=(1, 9)), "--format", "tif", code=1) is None  # a logarithmic curve


def test_an_avif_is_cropped_as_it_says(restore, tmp_path):
    data = bytearray(made(tmp_path, "avif", icc=ICC).read_bytes())
    start = data.index(b"colrprof")  # the profile's box becomes a crop
    data[start : start + 36] = b"clap" + struct.pack(">8i", 20, 1, 10, 1, 4, 1, -2, 2)
    (tmp_path / "b.avif").write_bytes(essential(data, b"clap"))
    assert np.abs(shown(restore(tmp_path / "b.avif", "--format", "png")) - photo()[6:16, 14:34]).mean() < 2


def essential(data, name):
    """Mark the only picture's property of this name as one that a decoder must heed."""
    start = data.index(b"ipco") + 4
    index = [found for found, _ in boxes.walk(data[start : data.index(b"ipma") - 4])].index(name) + 1
    links = data.index(b"ipma") + 15
    data[data.index(index, links)] |= 128
    return data


def test_a_jpegs_resolution_is_not_its_writers_filler(restore, tmp_path):
    exif = Image.Exif()
    for in_exif, in_header in (300, 72), (72, 300):
        exif.update({Tag.XResolution: in_exif, Tag.YResolution: in_exif, Tag.ResolutionUnit: 2})
        Image.fromarray(photo()).save(tmp_path / "a.jpg", exif=exif, dpi=(in_header, in_header))
        assert stated_dpi(restore(tmp_path / "a.jpg", "--format", "tif")) == (300, 300)


def test_jpeg_xl_and_jpeg_2000_become_png(restore, tmp_path):
    for channels in 1, 2, 3, 4:
        for pixels in photo(channels), photo(channels, np.uint16):
            (tmp_path / "a.jxl").write_bytes(imagecodecs.jpegxl_encode(pixels, lossless=True, effort=1))
            (tmp_path / "a.jp2").write_bytes(imagecodecs.jpeg2k_encode(pixels))
            for source in tmp_path / "a.jxl", tmp_path / "a.jp2":
                np.testing.assert_array_equal(read_image(source), np.atleast_3d(pixels), strict=True)
    assert restore(tmp_path / "a.jp2").name == "a.png"
    camera = made(tmp_path, "jpg", exif=camera_exif(6)[6:], orientation=6, icc=ICC)
    (tmp_path / "a.jxl").write_bytes(imagecodecs.jpegxl_encode_jpeg(camera.read_bytes()))
    result = restore(tmp_path / "a.jxl")
    assert np.array_equal(shown(result), shown(camera)) and Image.open(result).getexif()[Tag.Make] == "Acme"


def test_an_hdr_picture_goes_only_to_formats_that_can_say_so(restore, tmp_path, capsys):
    source = made(tmp_path, "heic", photo(3, np.uint16), cicp=(9, 16), exif=camera_exif()[6:])
    for suffix in "heic", "avif", "png":
        picture = open_picture(restore(source, "--format", suffix).read_bytes(), "")
        assert (picture.header.bits, picture.metadata.cicp) == (16, (9, 16))
    assert restore(source, "--format", "jpg", code=1) is None and "HDR" in capsys.readouterr().err
