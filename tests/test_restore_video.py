"""A video keeps all but its picture's size, or what it lacks is named."""

import io
import signal
import sys
from fractions import Fraction

import numpy as np
import pytest
from picture_files import photo, resizer
from picture_files import restore as restore

import crwkv_sr
from crwkv_sr.errors import InputError
from crwkv_sr.images import read_image
from crwkv_sr.inference import pipeline

av = pytest.importorskip("av")

TIMES = [0, 40, 80, 200, 240, 500, 540, 580]  # in milliseconds: a variable rate
SCENE = photo() // 4 + np.uint8([170, 40, 20])  # so red that a wrong matrix or range shows
SUBTITLES = b"1\n00:00:00,100 --> 00:00:00,400\nHello\n\n"


def film(path, codec="libx264", layout="yuv420p", sound="aac", times=TIMES, turn=0, **tags):
    with av.open(path, "w") as movie:
        movie.metadata["title"] = "Zoë's day"
        tick = Fraction(1, 25 if path.suffix in (".avi", ".mpg") else 1000)
        options = {"crf": "10"} if codec in ("libx264", "vp9") else {}
        picture = movie.add_stream(codec, 25, options, width=40, height=24, pix_fmt=layout, time_base=tick, **tags)
        picture.set_display_rotation(turn)
        voice = movie.add_stream(sound, 48000, layout="mono")
        voice.metadata["language"] = "deu"
        if path.suffix == ".mkv":
            with av.open(io.BytesIO(SUBTITLES), format="srt") as text:
                line = next(text.demux())
                line.stream = movie.add_stream_from_template(line.stream)
                movie.mux(line)
        for index, time in enumerate(times):
            frame = av.VideoFrame.from_ndarray(np.roll(SCENE, index, 0))
            frame.colorspace = tags.get("colorspace", 2)
            frame = frame.reformat(format=layout, dst_color_range=tags.get("color_range"))
            frame.pts, frame.time_base = time, Fraction(1, 1000)
            movie.mux(picture.encode(frame))
        tone = av.AudioFrame.from_ndarray(np.sin(np.arange(28800, dtype=np.float32) / 9)[None], "fltp", "mono")
        tone.sample_rate, tone.pts = 48000, 0
        movie.mux([*picture.encode(), *voice.encode(tone), *voice.encode()])
    return path


def watched(path):
    with av.open(path) as movie:
        return list(movie.decode(video=0))


def packets(path, kind):
    with av.open(path) as movie:
        return [bytes(packet) for packet in movie.demux() if packet.size and packet.stream.type == kind]


def error(result, source):
    def means(path):
        frames = [frame.to_ndarray(format="rgb48le") / 257 for frame in watched(path)]
        return np.reshape(frames, (len(frames), 6, -1, 10, frames[0].shape[1] // 10, 3)).mean((2, 4))

    return np.abs(means(result) - means(source)).mean()


@pytest.mark.parametrize(
    ("name", "codec", "sound"),
    [
        ("a.mp4", "libx264", "aac"),
        ("a.MOV", "libx264", "pcm_s16le"),
        ("a.mkv", "ffv1", "flac"),
        ("a.webm", "vp9", "libopus"),
    ],
)
def test_sound_subtitles_times_and_tags_are_kept(restore, tmp_path, capsys, name, codec, sound):
    source = film(tmp_path / name, codec, sound=sound)
    result = restore(source, scale=2)
    assert [(frame.width, round(1000 * frame.time)) for frame in watched(result)] == [
        (80, round(1000 * frame.time)) for frame in watched(source)
    ]
    assert error(result, source) < 1.5 and packets(result, "audio") == packets(source, "audio") != []
    assert packets(result, "subtitle") == [b"Hello"] * (name == "a.mkv")
    with av.open(result) as movie, av.open(source) as before:
        assert (movie.metadata["title"], movie.streams.audio[0].language) == ("Zoë's day", before.streams[1].language)
        assert movie.duration == pytest.approx(before.duration, abs=25_000)
    printed = capsys.readouterr()
    assert "frame 8/8" in printed.err and "not carried" not in printed.err and printed.out.startswith("1 restored")
    assert crwkv_sr.restore_file(tmp_path / "net.pth", source, result, progress=pytest.fail) == []  # it is done
    with av.open(restore(source, "--strip-metadata")) as movie:
        assert "title" not in movie.metadata


@pytest.mark.parametrize(
    ("layout", "tags"),
    [
        ("yuv420p10le", {"colorspace": 9, "color_primaries": 9, "color_trc": 18, "color_range": 1}),
        ("yuv444p", {"colorspace": 1, "color_primaries": 12, "color_trc": 13, "color_range": 2}),
    ],
)
def test_rotation_colour_and_depth_are_kept(restore, tmp_path, layout, tags):
    source = film(tmp_path / "a.mov", layout=layout, turn=90, sample_aspect_ratio=Fraction(4, 3), **tags)
    result = restore(source, "--size", "48x999", "--strip-metadata")
    frame = watched(result)[0]
    crwkv_sr.restore_file(resizer(), source, tmp_path / "b.mov", compare=True)
    assert (
        np.abs(
            read_image(tmp_path / "b.mov.compare.png")[:, 24:] / (257 if "10" in layout else 1) - np.rot90(SCENE)
        ).mean()
        < 3
    )
    assert (frame.width, frame.height, frame.rotation, frame.format.name.replace("j", "")) == (80, 48, 90, layout)
    assert {name: getattr(frame, name) for name in tags} == tags and error(result, source) < 1.5
    with av.open(result) as movie:
        assert movie.streams.video[0].sample_aspect_ratio == Fraction(4, 3)


def test_an_odd_size_encodes_and_what_is_left_out_is_named(tmp_path):
    source = film(tmp_path / "a.mkv")
    lost = crwkv_sr.restore_file(resizer(), source, tmp_path / "b.mp4", scale=0.625)
    assert lost == ["the odd size (an edge is repeated)", "its subtitle stream 2"]
    assert [(frame.width, frame.height) for frame in watched(tmp_path / "b.mp4")] == [(26, 16)] * 8


def test_sound_that_the_container_cannot_hold_is_coded_afresh(tmp_path):
    source = film(tmp_path / "a.mov", sound="pcm_s16le")
    assert crwkv_sr.restore_file(resizer(), source, tmp_path / "b.webm") == ["the coding of its sound (pcm_s16le)"]
    with av.open(tmp_path / "b.webm") as movie:
        sound = np.concatenate([frame.to_ndarray()[0] for frame in movie.decode(audio=0)])
    assert np.abs(sound[:28800] - np.sin(np.arange(28800) / 9)).mean() < 0.05


def test_a_stated_crop_is_applied(tmp_path):
    data = film(tmp_path / "a.mkv", "ffv1", "bgr0").read_bytes()
    start = data.index(b"\xb0\x81\x28\xba\x81\x18") + 6  # after the size, where the display's unit gives way
    cropped = data[:start] + b"\x54\xcc\x81\x08" + data[start + 4 :]
    frame = watched(io.BytesIO(crwkv_sr.restore(resizer(), cropped)))[0]
    assert np.array_equal(frame.to_ndarray(format="rgb24"), SCENE[:, 8:])


@pytest.mark.parametrize(
    ("name", "codec"), [("a.avi", "mjpeg"), ("a.avi", "libx264"), ("a.mts", "libx264"), ("a.mpg", "mpeg2video")]
)
def test_an_old_container_becomes_matroska(restore, tmp_path, name, codec):
    layout = "yuvj422p" if codec == "mjpeg" else "yuv420p"
    source = film(tmp_path / name, codec, layout, "mp2", range(0, 320, 40))
    (old := tmp_path / "old" / name).parent.mkdir()
    old.write_bytes(source.read_bytes().replace("Zoë".encode(), "Zoëy".encode("latin-1")))
    result = restore(old, "--format", "jpg")  # which is for the pictures
    assert result.name == "a.mkv" and error(result, source) < 1.5 and packets(result, "audio")
    assert watched(result)[0].time < 0.1
    assert np.diff([frame.time for frame in watched(result)]) == pytest.approx([0.04] * 7)


def test_interlaced_video_becomes_progressive(tmp_path):
    source = film(tmp_path / "a.mp4", flags=av.codec.context.Flags.interlaced_dct)
    assert crwkv_sr.restore_file(resizer(), source, tmp_path / "b.mp4") == ["interlacing (the result is progressive)"]
    assert [frame.time for frame in watched(tmp_path / "b.mp4")] == [frame.time for frame in watched(source)]


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.avi"])
def test_a_video_that_is_cut_short_is_refused(tmp_path, name):
    data = film(tmp_path / name, sound="mp2", times=range(0, 2000, 40)).read_bytes()
    for cut in data[:-300], data[: len(data) * 2 // 3].ljust(len(data), b"\0"):
        with pytest.raises(InputError, match="truncated"):
            crwkv_sr.restore(resizer(), cut)


def test_a_result_that_is_broken_off_is_absent(restore, tmp_path, monkeypatch):
    source, calls = film(tmp_path / "a.mp4", times=range(0, 1600, 40)), iter([pipeline.run_together] * 2)

    def interrupt(*args, **options):
        signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr(pipeline, "run_together", lambda *args, **options: next(calls, interrupt)(*args, **options))
    assert restore(source, code=130) is None


def test_without_pyav_the_message_says_what_to_install(restore, tmp_path, monkeypatch, capsys):
    source = film(tmp_path / "a.mp4")
    monkeypatch.setitem(sys.modules, "av", None)
    monkeypatch.delitem(sys.modules, "crwkv_sr.images.video", raising=False)
    assert restore(source, code=1) is None and "a.mp4: video needs PyAV: pip install av" in capsys.readouterr().err


@pytest.mark.parametrize("width", [36, 48])
def test_a_narrow_hevc_result_is_coded_without_the_tree_that_overruns_its_buffer(restore, tmp_path, width):
    result = restore(film(tmp_path / "a.mov", layout="yuv420p10le"), "--size", f"{width}x999")
    assert watched(result)[0].width == width
    assert b" no-cutree" in result.read_bytes()  # x265 lists its settings in the stream
