"""Video, through PyAV. The picture is coded afresh, and the other streams are copied packet by packet."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from fractions import Fraction
from itertools import chain, takewhile
from typing import Any, BinaryIO

import av
import numpy as np
from av.video.reformatter import Interpolation as Flag
from av.video.reformatter import VideoReformatter

from crwkv_sr.errors import InputError
from crwkv_sr.images import boxes, formats
from crwkv_sr.images.folders import Source, mapped, opened
from crwkv_sr.images.picture import Extra, Frame, Header, Metadata, Picture

_DEMUXERS = {"format_whitelist": "mov,matroska,avi,asf,mpeg,mpegts"}  # a playlist could name other files and hosts
_EXACT = Flag.BICUBIC | Flag.ACCURATE_RND | Flag.FULL_CHR_H_INT | Flag.FULL_CHR_H_INP  # the default is a level too dark
_RGB, _BT709, _UNSPECIFIED, _BT601, _LIMITED, _FULL = 0, 1, 2, 6, 1, 2
# EXIF's orientations, by the signs of the corner of a display matrix.
_TURNS = {(1, 0, 0, 1): 1, (-1, 0, 0, 1): 2, (-1, 0, 0, -1): 3, (1, 0, 0, -1): 4}
_TURNS |= {(0, 1, 1, 0): 5, (0, 1, -1, 0): 6, (0, -1, -1, 0): 7, (0, -1, 1, 0): 8}
_LEFT_OUT = {"A53": "closed captions", "DOVI": "Dolby Vision", "SPHERICAL": "360° layout", "STEREO": "3D layout"}
_LEFT_OUT |= dict.fromkeys(("MASTERING", "CONTENT_LIGHT", "DYNAMIC_HDR"), "HDR light levels")
_OPTIONS = {
    "libx264": {"preset": "superfast"},
    "libx265": {"preset": "ultrafast", "x265-params": "log-level=none"},
    "libvpx-vp9": {"deadline": "realtime", "cpu-used": "8", "row-mt": "1"},
    "ffv1": {"level": "3"},
}


@contextmanager
def _open(source: Source) -> Iterator[tuple[Any, Any]]:
    try:
        with opened(source) as file, av.open(file, "r", options=_DEMUXERS, metadata_errors="replace") as movie:
            if not (stream := movie.streams.best("video")) or stream.codec_context is None:
                raise InputError("has no picture that can be decoded")
            yield movie, stream
    except av.FFmpegError as error:
        raise OSError(error.errno, error.strerror) from None


def _decoded(source: Source, interlaced: bool) -> Iterator[Any]:
    with _open(source) as (movie, stream):
        stream.thread_type, graph = "AUTO", av.filter.Graph()
        if interlaced:
            graph.link_nodes(graph.add_buffer(stream), graph.add("bwdif", "send_frame"), graph.add("buffersink"))
        end = 0
        for frame in chain(movie.decode(stream), [None] * interlaced):
            if frame:
                if frame.is_corrupt:
                    raise OSError("a frame is damaged")
                stamp = frame.dts if movie.format.name == "avi" else frame.best_effort_timestamp  # AVI has no other
                frame.pts = end if stamp is None else stamp
                end = frame.pts + frame.duration
            if not interlaced:
                yield frame
                continue
            graph.vpush(frame)
            with suppress(av.BlockingIOError, av.EOFError):
                yield from iter(graph.vpull, None)


def read(source: Source) -> Picture:
    data = mapped(source)
    kind = formats.by_content(head := data[:4096])
    index = bytes(dict(boxes.walk(data))[b"moov"]) if kind in ("MP4", "MOV") else b""
    with _open(source) as (movie, stream):
        count, end = 0, 0.0
        for packet in movie.demux():
            count += packet.stream is stream and packet.size > 0 and not packet.is_discard
            end = max(end, ((packet.pts or packet.dts or 0) + (packet.duration or 0)) * packet.time_base)
        stated = movie.duration / av.time_base if kind in ("MKV", "WEBM", "AVI") and movie.duration else 0
        if end < stated - 0.5 or _stated_size(head) > len(data):
            raise OSError("its end is missing")
        has_alpha = "ALPHA_MODE" in map(str.upper, stream.metadata)
    first = next(_decoded(source, False))
    if re.search(rb"(?s)\xb0[\x81\x82]..?\xba.{2,48}\x54[\xaa\xbb\xcc\xdd](\x81[^\0]|\x82)", head) and not index:
        raise InputError("Matroska's cropping is not supported; apply it first, for example with FFmpeg")
    clap = re.search(rb"(?s)\0\0\0\x28clap(.{32})", index)
    shown = boxes.aperture(clap[1], first.height, first.width) if clap else np.s_[: first.height, : first.width]
    sides = {key.name: bytes(side) for key, side in first.side_data.items()}
    matrix = np.frombuffer(sides["DISPLAYMATRIX"], np.int32)[[0, 1, 3, 4]] if "DISPLAYMATRIX" in sides else (1, 0, 0, 1)
    if (turn := _TURNS.get(tuple(np.sign(matrix)))) is None:
        raise InputError("is turned by other than a right angle, which is not supported")
    depth = max(part.bits for part in first.format.components)
    lost = [label for start, label in _LEFT_OUT.items() if any(name.startswith(start) for name in sides)]
    lost += ["transparency"] * (has_alpha or any(part.is_alpha for part in first.format.components))
    lost += ["interlacing (the result is progressive)"] * first.interlaced_frame
    if first.colorspace in (_RGB, _UNSPECIFIED):  # players guess it from the size, which is about to change
        first.colorspace = _BT709 if first.height >= 720 else _BT601
    first.color_range = first.color_range or _LIMITED
    extras = (*map(Extra, lost), Extra("", "video", (source, first), colour=True), Extra("", "video tags"))
    meta = Metadata(orientation=turn, cicp=(first.color_primaries, first.color_trc), bits=depth, extras=extras)

    def frames() -> Iterator[Frame]:
        converter, layout = VideoReformatter(), "rgb48le" if depth > 8 else "rgb24"
        for frame in _decoded(source, first.interlaced_frame):
            time = frame.pts * frame.time_base, (frame.pts + frame.duration) * frame.time_base
            frame.colorspace = frame.colorspace and first.colorspace
            rgb = converter.reformat(frame, first.width, first.height, layout, interpolation=_EXACT)
            yield rgb.to_ndarray()[shown], replace(meta, time=time, orientation=1)  # turning would cost time

    shape = shown[0].stop - (shown[0].start or 0), shown[1].stop - (shown[1].start or 0), 3
    return Picture.of(str(kind), shape, 16 if depth > 8 else 8, meta, frames, frames=count)


def _stated_size(head: bytes) -> int:
    """What an AVI or a Matroska file says of its length, if anything."""
    if segment := re.search(rb"(?s)^\x1aE.{0,99}?\x18S\x80g\x01([^\xff].{6})", head):
        return segment.end() + int.from_bytes(segment[1])
    return int.from_bytes(head[4:8], "little") if head.startswith(b"RIFF") else 0


def _add_picture(result: Any, stream: Any, first: Any, bits: int, kind: str, quality: int) -> Any:
    """An encoder with the colours, rotation and chroma of `stream`, whose first frame is `first`."""
    name = "libvpx-vp9" if kind == "WEBM" else "libx265" if bits > 8 else "libx264"
    chroma = "420" if first.format.chroma_height(4) < 4 else "422" if first.format.chroma_width(4) < 4 else "444"
    layout = f"yuv{chroma}p" + "10le" * (bits > 8)
    if (stream.codec_context.name, kind) == ("ffv1", "MKV"):  # an archive's master stays lossless
        name, layout = "ffv1", first.format.name
    options = _OPTIONS[name] | {"crf": str(round((100 - quality) / 2) + 3)}
    picture = result.add_stream(name, stream.guessed_rate, options, time_base=stream.time_base, pix_fmt=layout)
    picture.thread_type, picture.sample_aspect_ratio = "AUTO", stream.sample_aspect_ratio or Fraction(1)
    is_rgb = av.VideoFormat(layout).is_rgb
    picture.colorspace, picture.color_range = (_RGB, _FULL) if is_rgb else (first.colorspace, first.color_range)
    picture.color_primaries, picture.color_trc = first.color_primaries, first.color_trc
    if turn := first.side_data.get("DISPLAYMATRIX"):
        picture.set_display_matrix(np.frombuffer(turn, np.int32) * [1, 1, 1, 1, 1, 1, 0, 0, 1])  # without its offset
    if name == "libx265" and kind != "MKV":
        picture.codec_tag = "hvc1"  # the one that Apple's players take
    return picture


def _add_others(result: Any, movie: Any, copies: dict[int, Any], tagged: bool) -> None:
    """Add to `copies` the streams for which `result` has a place. Unless `tagged`, only languages are told."""
    for other in movie.streams:
        with suppress(ValueError):
            if other.type in ("audio", "subtitle", "attachment"):
                copies[other.index] = result.add_stream_from_template(other)
        if copy := copies.get(other.index):
            wanted = "(?!BPS|NUMBER_OF|_STATISTICS)" if tagged else "language|filename|mimetype"
            copy.metadata.update({key: text for key, text in other.metadata.items() if re.match(wanted, key)})
            copy.disposition = other.disposition.value
    if tagged:
        result.metadata.update(movie.metadata)
        result.set_chapters(movie.chapters())
        if any("." in key for key in movie.metadata):  # a phone's own, with the place and the time
            result.container_options["movflags"] = "use_metadata_tags"


def write_frames(file: BinaryIO, frames: Iterator[Frame], kind: str, header: Header, quality: int) -> list[str]:
    pixels, meta = start = next(frames)
    ((source, first),), muxer = meta.contents("video"), {"MKV": "matroska"}.get(kind, kind.lower())
    options = {"avoid_negative_ts": "make_zero"} if header.format == "MPEG" else {}  # whose clock starts anywhere
    with _open(source) as (movie, stream), av.open(file, "w", muxer, container_options=options) as result:
        picture, tick = _add_picture(result, stream, first, meta.bits, kind, quality), stream.time_base
        _add_others(result, movie, copies := {stream.index: picture}, bool(meta.contents("video tags")))
        must_be_even = picture.name.startswith("libx") and "444" not in picture.pix_fmt
        spare = [(0, side % 2 * must_be_even) for side in pixels.shape[:2]]
        picture.height, picture.width = pixels.shape[0] + spare[0][1], pixels.shape[1] + spare[1][1]
        lost = ["the odd size (an edge is repeated)"] * bool(np.any(spare))
        lost += ["bits beyond 10"] * (meta.bits > 10 and picture.name != "ffv1")
        lost += ["the pixels' aspect ratio"] * (stream.sample_aspect_ratio not in (None, 1) and kind == "WEBM")
        lost += [f"its {other.type} stream {other.index}" for other in movie.streams if other.index not in copies]
        packets, converter, durations = movie.demux(), VideoReformatter(), dict[int, int]()

        def encode(frame: Any) -> None:
            for packet in picture.encode(frame):
                packet.duration = durations.pop(packet.pts, 0)
                result.mux(packet)
            # The other streams keep in step, so that the muxer need hold nothing back.
            for packet in takewhile(lambda packet: frame is None or packet.stream is not stream, packets):
                if packet.size and packet.stream is not stream and packet.stream.index in copies:
                    packet.stream = copies[packet.stream.index]
                    result.mux(packet)

        for pixels, meta in chain([start], frames):
            padded = np.pad(pixels, [*spare, (0, 0)], "edge") if np.any(spare) else pixels
            rgb = av.VideoFrame.from_numpy_buffer(padded, "rgb48le" if meta.bits > 8 else "rgb24")
            rgb.colorspace, span = picture.colorspace, picture.color_range
            frame = converter.reformat(rgb, format=picture.pix_fmt, dst_color_range=span, interpolation=_EXACT)
            frame.pts, frame.time_base = (pts := round(meta.time[0] / tick)), tick
            durations[pts] = round(meta.time[1] / tick) - pts
            encode(frame)
        encode(None)
    return lost
