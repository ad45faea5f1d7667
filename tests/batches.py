"""A small network and pictures in the working folder, for tests of `crwkv-sr restore`."""

import os
import zlib
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from crwkv_sr.archs import OmniRWKVSR
from crwkv_sr.cli import main


def settle_in(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.save({"params": OmniRWKVSR(upscale=2, embed_dim=16, depths=(1,)).state_dict()}, "net.pth")


def restore(*arguments):
    return main(["restore", "--model", "net.pth", *arguments])


def save(*names, size=(12, 10), **options):
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        pixels = np.random.default_rng(zlib.crc32(os.fsencode(name))).integers(0, 256, (size[1], size[0], 3), np.uint8)
        Image.fromarray(pixels).save(name, **options)


def contents(folder):
    return {
        path.relative_to(folder).as_posix(): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()
    }
