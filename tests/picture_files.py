"""Small picture files, and `crwkv-sr restore` with a model that only resizes, so its pixels are known beforehand."""

import shutil

import cv2
import imagecodecs
import numpy as np
import pytest
import torch
from PIL import Image, ImageCms, ImageOps
from PIL.ExifTags import GPS, IFD
from PIL.ExifTags import Base as Tag

from crwkv_sr.archs import OmniRWKVSR
from crwkv_sr.cli import main
from crwkv_sr.images.encoding import encode
from crwkv_sr.images.picture import Metadata

ICC = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
GREY_ICC = imagecodecs.cms_profile("gray", gamma=2.2)
ARTIST = "© Zoë 山田".encode()
ALL = {"jpg": "JPEG", "png": "PNG", "webp": "WEBP", "tif": "TIFF", "bmp": "BMP", "heic": "HEIC", "avif": "AVIF"}


def resizer(scale=1):
    return OmniRWKVSR(upscale=scale, embed_dim=16, depths=(0,), bicubic_base=True, head_scale=0)


@pytest.fixture
def restore(tmp_path):
    def run(source, *flags, scale=1, code=0):
        torch.save(resizer(scale).state_dict(), tmp_path / "net.pth")
        out = tmp_path / "out"
        shutil.rmtree(out, ignore_errors=True)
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


def made(folder, suffix, pixels=None, **tags):
    path = folder / f"a.{suffix}"
    path.write_bytes(encode(photo() if pixels is None else pixels, ALL[suffix], Metadata(**tags))[0])
    return path
