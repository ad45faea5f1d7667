"""Image files: the one decoder, encoder and folder walker, shared by training, testing and restoring.

Pixels are [H, W, C] uint8 or uint16: C is 1 (grey), 2 (grey, alpha), 3 (RGB) or 4 (RGBA). TIFF and `.npy` also hold
int16, int32, floating point and any number of bands. Each format has a module with `read` and `write`, which hands
the work to a library and is imported on first use.
"""

from crwkv_sr.images.decoding import decode, decode_top, open_picture, probe, read_image, upright, verify
from crwkv_sr.images.folders import find_images, read_bytes
from crwkv_sr.images.formats import SUFFIXES
from crwkv_sr.images.picture import Header
from crwkv_sr.images.pixels import orient

__all__ = [
    "SUFFIXES",
    "Header",
    "decode",
    "decode_top",
    "find_images",
    "open_picture",
    "orient",
    "probe",
    "read_bytes",
    "read_image",
    "upright",
    "verify",
]
