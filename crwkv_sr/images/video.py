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
from av.filter import Graph
from av.video.reformatter import Interpolation as Flag
from av.video.reformatter import VideoReformatter

from crwkv_sr.errors import InputError
from crwkv_sr.images import boxes, formats
from crwkv_sr.images.folders import Source, mapped, opened
from crwkv_sr.images.picture import Extra, Frame, Header, Metadata, Picture

_DEMUXERS = {"format_whitelist": "mov,matroska,avi,asf,mpeg,mpegts"}  # a playlist could name other files and hosts
_OLD_TEXT: Any = {"metadata_errors": "replace"} if av.__version__ < "19" else {}  # from then on it is not refused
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
}


@contextmanager
def _open(source: Source) -> Iterator[tuple[Any, Any]]:
    try:
        with opened(source) as file, av.open(file, "r", container_options=_DEMUXERS, **_OLD_TEXT) as movie:
            if not (stream := movie.streams.best("video")) or stream.codec_context is None:
                raise InputError("has no picture that can be decoded")
            yield movie, stream
    except av.FFmpegError as error:
        raise OSError(error.errno, error.strerror) from None


def _decoded(source: Source, interlaced: bool) -> Iterator[Any]:
    with _open(source) as (movie, stream):
        stream.codec_context.thread_type, graph = "AUTO", Graph()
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
    shown = _shown(index or data[: 2**14], first.height, first.width)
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

    shape = shown[0].stop - shown[0].start, shown[1].stop - shown[1].start, 3
    return Picture.of(str(kind), shape, 16 if depth > 8 else 8, meta, frames, frames=count)


def _shown(header: bytes, height: int, width: int) -> tuple[slice, slice]:
    """The rows and columns that an MP4 or Matroska header says to show. PyAV does not tell."""
    if clap := re.search(rb"(?s)\0\0\0\x28clap(.{32})", header):
        return boxes.aperture(clap[1], height, width)
    track = re.search(rb"(?s)^\x1aE.*?\xb0(?:\x81.|\x82..)\xba[\x81\x82].{64}", header)
    found = dict(re.findall(rb"(?s)\x54([\xaa\xbb\xcc\xdd])(\x81.|\x82..)", track[0][-64:] if track else b""))
    bottom, top, left, right = (int.from_bytes(found.get(key, b"")[1:]) for key in (b"\xaa", b"\xbb", b"\xcc", b"\xdd"))
    return slice(top, height - bottom), slice(left, width - right)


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
    options = _OPTIONS[name] | {"crf": str(round((100 - quality) / 2) + 3)}
    if (stream.codec_context.name, kind) == ("ffv1", "MKV"):  # an archive's master stays lossless
        name, layout, options = "ffv1", first.format.name, {"level": "3"}
    picture = result.add_stream(name, stream.guessed_rate, options, time_base=stream.time_base, pix_fmt=layout)
    coder = picture.codec_context
    coder.thread_type, coder.sample_aspect_ratio = "AUTO", stream.sample_aspect_ratio or Fraction(1)
    is_rgb = av.VideoFormat(layout).is_rgb
    coder.colorspace, coder.color_range = (_RGB, _FULL) if is_rgb else (first.colorspace, first.color_range)
    coder.color_primaries, coder.color_trc = first.color_primaries, first.color_trc
    if turn := first.side_data.get("DISPLAYMATRIX"):
        picture.set_display_matrix(np.frombuffer(turn, np.int32) * [1, 1, 1, 1, 1, 1, 0, 0, 1])  # without its offset
    if name == "libx265" and kind != "MKV":
        coder.codec_tag = "hvc1"  # the one that Apple's players take
    return picture


def _add_others(result: Any, movie: Any, copies: dict[int, Any], tagged: bool) -> None:
    """Add to `copies` the sound, and the streams for which `result` has a place. Tags may be only the language."""
    for other in movie.streams:
        with suppress(ValueError):
            if other.type in ("audio", "subtitle", "attachment"):
                copies[other.index] = result.add_stream_from_template(other)
        if other.type == "audio" and other.index not in copies:
            coder = {"webm": "libopus", "matroska": "flac"}.get(result.format.name, "aac")
            copies[other.index] = result.add_stream(coder, 48000, layout=f"{other.codec_context.channels}c")
        if copy := copies.get(other.index):
            wanted = "(?!BPS|NUMBER_OF|_STATISTICS)" if tagged else "language|filename|mimetype"
            copy.metadata.update({key: text for key, text in other.metadata.items() if re.match(wanted, key)})
            copy.disposition = other.disposition.value
    if tagged:
        result.metadata.update(movie.metadata)
        result.set_chapters(movie.chapters())
        if result.format.name in ("mp4", "mov") and any("." in key for key in movie.metadata):  # a phone's own tags
            result.container_options["movflags"] = "use_metadata_tags"


def write_frames(file: BinaryIO, frames: Iterator[Frame], kind: str, header: Header, quality: int) -> list[str]:
    pixels, meta = start = next(frames)
    ((source, first),), muxer = meta.contents("video"), {"MKV": "matroska"}.get(kind, kind.lower())
    options = {"avoid_negative_ts": "make_zero"} if header.format == "MPEG" else {}  # whose clock starts anywhere
    with _open(source) as (movie, stream), av.open(file, "w", muxer, container_options=options) as result:
        picture, tick = _add_picture(result, stream, first, meta.bits, kind, quality), stream.time_base
        _add_others(result, movie, copies := {stream.index: picture}, bool(meta.contents("video tags")))
        coder = picture.codec_context
        must_be_even = coder.name.startswith("libx") and "444" not in coder.pix_fmt
        spare = [(0, side % 2 * must_be_even) for side in pixels.shape[:2]]
        coder.height, coder.width = pixels.shape[0] + spare[0][1], pixels.shape[1] + spare[1][1]
        if coder.name == "libx265" and coder.width < 64:  # on so narrow a frame, its cutree corrupts the heap
            coder.options["x265-params"] += ":cutree=0"
        lost = ["the odd size (an edge is repeated)"] * bool(np.any(spare))
        lost += ["bits beyond 10"] * (meta.bits > 10 and coder.name != "ffv1")
        lost += ["the pixels' aspect ratio"] * (coder.sample_aspect_ratio != 1 and kind == "WEBM")
        chapters = [one for one in movie.streams.data if one.name == "bin_data" and movie.chapters()]
        left = [one for one in movie.streams if one.index not in copies and one not in chapters]
        lost += [f"its {one.type} stream {one.index}" for one in left]
        # The sound that is coded afresh, with the count of its samples so far.
        recoded = {one: 0 for one in movie.streams.audio if copies[one.index].codec_context.is_encoder}
        lost += [f"the coding of its sound ({one.codec_context.name})" for one in recoded]
        packets, converter, durations = movie.demux(), VideoReformatter(), dict[int, int]()

        def encode(frame: Any) -> None:
            for packet in picture.encode(frame):
                packet.duration = durations.pop(packet.pts, 0)
                result.mux(packet)
            # The other streams keep in step, so that the muxer need hold nothing back.
            for packet in takewhile(lambda packet: frame is None or packet.stream is not stream, packets):
                copy = copies.get(packet.stream.index, picture)
                if packet.stream in recoded:
                    for sound in packet.decode():  # some have no time, or overlap
                        sound.pts = max(round((sound.time or 0) * sound.sample_rate), recoded[packet.stream])
                        sound.time_base = Fraction(1, sound.sample_rate)
                        recoded[packet.stream] = sound.pts + sound.samples
                        result.mux(copy.encode(sound))
                    result.mux([] if packet.size else copy.encode(None))  # an empty packet ends a stream
                elif packet.size and copy is not picture:
                    packet.stream = copy
                    result.mux(packet)

        for pixels, meta in chain([start], frames):
            padded = np.pad(pixels, [*spare, (0, 0)], "edge") if np.any(spare) else pixels
            rgb = av.VideoFrame.from_numpy_buffer(padded, "rgb48le" if meta.bits > 8 else "rgb24")
            rgb.colorspace, span = coder.colorspace, coder.color_range
            frame = converter.reformat(rgb, format=coder.pix_fmt, dst_color_range=span, interpolation=_EXACT)
            frame.pts, frame.time_base = (pts := round(meta.time[0] / tick)), tick
            durations[pts] = round(meta.time[1] / tick) - pts
            encode(frame)
        encode(None)
    return lost
