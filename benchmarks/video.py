"""What decoding and encoding add to the networks' time on a file of frames, and whether memory grows with its length.

The video is a pan across a photo, with fresh noise in each frame. Times are CPU time, with the networks on one thread.
"""

import argparse
import resource
import tempfile
import time
from dataclasses import replace
from itertools import islice
from pathlib import Path

import av
import cv2
import numpy as np
import skimage.data
import torch

import crwkv_sr
from crwkv_sr.images import open_picture
from crwkv_sr.inference.frames import restored_frames
from crwkv_sr.inference.restoring import recipe_for
from crwkv_sr.memory import keep_freed_memory

CODINGS = {  # the suffix, the codec, the pixels and the rotation
    "h264": ("mp4", "libx264", "yuv420p", 0),
    "portrait": ("mp4", "libx264", "yuv420p", 90),
    "hevc10": ("mov", "libx265", "yuv420p10le", 0),
    "vp9": ("webm", "libvpx-vp9", "yuv420p", 0),
}
OTHERS = ("gif", "png", "webp", "tif")


def film(folder: Path, coding: str, frames: int, height: int) -> Path:
    if coding in OTHERS:
        first, *rest = (frame.to_image() for frame in av.open(film(folder, "h264", frames, height)).decode())
        first.save(path := folder / f"{coding}-{frames}.{coding}", save_all=True, append_images=rest, method=0)
        return path
    (suffix, codec, layout, turn), width = CODINGS[coding], height * 16 // 9 // 2 * 2
    scene, noise = cv2.resize(skimage.data.coffee(), (2 * width, height)), np.random.default_rng(0)
    options = {"crf": "23", "preset": "ultrafast", "deadline": "realtime", "x265-params": "log-level=none"}
    with av.open(path := folder / f"{coding}-{frames}.{suffix}", "w") as movie:
        picture = movie.add_stream(codec, 25, options, width=width, height=height, pix_fmt=layout)
        picture.set_display_rotation(turn)
        for index in range(frames):
            pixels = scene[:, 2 * index % width :][:, :width] + 4 * noise.standard_normal((height, width, 1), "f4")
            movie.mux(picture.encode(av.VideoFrame.from_ndarray(pixels.clip(0, 255).astype(np.uint8))))
        movie.mux(picture.encode())
    return path


def seconds_of_the_networks(networks: list, source: Path) -> float:
    """On frames that are already decoded, in the same lots."""
    picture, seconds = open_picture(source, source.name), 0.0
    frames = picture.frames()
    while lot := list(islice(frames, 16)):
        start = time.process_time()
        list(restored_frames(recipe_for(networks), replace(picture, frames=lot.__iter__)))
        seconds += time.process_time() - start
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--codings", nargs="+", choices=[*CODINGS, *OTHERS], default=["h264"])
    parser.add_argument("--frames", nargs="+", type=int, default=[16])
    parser.add_argument("--height", type=int, default=180)
    args = parser.parse_args()
    keep_freed_memory()
    torch.set_num_threads(1)
    networks = [crwkv_sr.load(model) for model in args.models]
    with tempfile.TemporaryDirectory() as folder:
        crwkv_sr.restore(networks, film(Path(folder), "h264", 4, args.height).read_bytes())
        for source in (film(Path(folder), name, n, args.height) for name in args.codings for n in args.frames):
            start = time.process_time()
            crwkv_sr.restore_file(networks, source, Path(folder, "out"))
            whole, peak = time.process_time() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10
            alone = seconds_of_the_networks(networks, source)
            print(
                f"{source.stem}: {whole:.2f} s, {whole / alone - 1:+.0%} on the networks' {alone:.2f} s; {peak:.0f} MB"
            )


if __name__ == "__main__":
    main()
