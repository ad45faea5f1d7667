"""How `crwkv-sr restore` runs a batch, and what a fault costs it."""

import errno
import itertools
import os
import struct
import subprocess
import sys
import threading
import zlib
from html.parser import HTMLParser
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import unquote, urlsplit

import numpy as np
import pytest
import torch
from batches import contents, restore, save, settle_in
from PIL import Image

import crwkv_sr
from crwkv_sr import images
from crwkv_sr.archs import OmniRWKVSR
from crwkv_sr.cli import main
from crwkv_sr.files import batch, planning, task
from crwkv_sr.inference import pipeline


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    settle_in(tmp_path, monkeypatch)


def test_a_tree_is_mirrored_and_stray_files_are_skipped(capsys):
    photos = ["a.png", "B.JPG", "2024/v1.2 été 山.webp", "2024/deep/d.tiff", "{e}%s.bmp"]
    save(*(f"in/{name}" for name in photos), "single.jpeg")
    for stray in ("notes.txt", "Thumbs.db", ".DS_Store", "._a.png", "voice.wav", "B.CR2"):
        Path("in", stray).write_text("stray")
    assert restore("in/", "single.jpeg", "./single.jpeg", "-o", "new/out") == 0
    assert set(contents("new/out")) == {*photos, "single.jpeg"}
    assert {Image.open(Path("new/out", name)).size for name in photos} == {(24, 20)}
    printed = capsys.readouterr()
    assert printed.out.startswith(f"6 restored to {Path('new/out')}, 4 skipped (1 .cr2, 1 .db, 1 .txt, 1 .wav)")
    assert "100%" in printed.err and "file 6/6, tile 1/1" in printed.err


def test_bad_files_are_named_and_the_rest_go_on(capsys):
    cut = ["cut.jpg", "cut.png", "cut.webp", "cut.tif", "cut.bmp"]
    save("in/z.png", *(f"in/{name}" for name in cut), size=(64, 64))
    for name in cut:
        os.truncate(f"in/{name}", os.path.getsize(f"in/{name}") * 3 // 4)
    Image.new("LAB", (8, 8)).save("in/lab.tif")
    for name in ("empty.png", "phone.HEIC", "clip.mov", "only-raw.nef"):
        Path("in", name).touch()
    bad = set(contents("in")) - {"z.png"} | {"gone.png", "loop.png"}
    Path("in/loop.png").symlink_to("loop.png")
    Path("in/gone.png").symlink_to("nowhere")
    assert restore("in", "-o", "out") == 1
    printed = capsys.readouterr()
    assert set(contents("out")) == {"z.png"} and f"{len(bad)} failed" in printed.out
    assert all(printed.err.count(f"{Path('in', name)}: ") == 1 for name in bad)


@pytest.mark.parametrize(
    ("size", "flags", "message"),
    [
        ((40_000, 40_000), [], "over the limit of 500 megapixels"),
        ((20_000, 20_000), [], "over the limit of 1000 megapixels"),
        ((9_000, 100), ["--format", "webp"], "too large for WEBP"),
    ],
)
def test_too_many_pixels_are_refused_before_decoding(size, flags, message, monkeypatch, capsys):
    save("a.png")
    data = Path("a.png").read_bytes()
    header = b"IHDR" + struct.pack(">II", *size) + data[24:29]
    Path("a.png").write_bytes(data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:])
    monkeypatch.delattr(task.Task, "decode")
    assert restore("a.png", "-o", "out", *flags) == 1
    assert message in capsys.readouterr().err


def test_models_run_in_turn_and_a_size_is_fitted_to_each_picture():
    save("in/wide.png", size=(12, 6))
    save("in/tall.png", size=(6, 12))
    assert restore("in", "-o", "twice", "-m", "net.pth") == main(["restore", "in", "-o", "fit", "--size", "30x20"]) == 0
    assert Image.open("twice/wide.png").size == (48, 24)
    assert (Image.open("fit/wide.png").size, Image.open("fit/tall.png").size) == ((30, 15), (10, 20))


def test_patterns_and_a_tilde_that_the_shell_left_are_expanded(monkeypatch):
    save("home/a [1]/b.jpg", "home/a [1]/c.jpg", "home/a [1]/d.png")
    for name in "HOME", "USERPROFILE":
        monkeypatch.setenv(name, os.path.abspath("home"))
    assert restore("~/a [1]/*.jpg", "--output=~/out") == 0
    crwkv_sr.restore_file("net.pth", "~/a [1]/d.png", "~/out")
    assert set(contents("home/out")) == {"b.jpg", "c.jpg", "d.png"} and not Path("~").exists()


def test_the_quote_that_windows_leaves_on_a_folder_is_dropped(monkeypatch):
    save("my photos/a.png")
    monkeypatch.setattr(planning, "os", SimpleNamespace(name="nt", path=os.path))
    assert restore('my photos"', "-o", 'out"') == 0 and set(contents("out")) == {"a.png"}


def test_a_range_may_start_below_zero():
    np.save("a.npy", pixels := np.random.default_rng(0).normal(0, 300, (10, 12)).astype(np.float32))
    assert restore("a.npy", "-o", "b.npy", "--range", "-1e3", "3e3") == 0
    assert np.array_equal(np.load("b.npy"), crwkv_sr.restore("net.pth", pixels, value_range=(-1000, 3000)))


def test_each_model_of_a_chain_has_its_own_strength():
    save("a.png")
    assert restore("a.png", "-o", "b.png", "-m", "net.pth", "--strength", "0.25,1") == 0
    assert restore("a.png", "-o", "b.png", "-m", "net.pth", "--strength", "0.25", "--strength", "1") == 0  # the same
    expected = crwkv_sr.restore(["net.pth"] * 2, images.read_image("a.png"), strength=[0.25, 1])
    assert np.array_equal(images.read_image("b.png"), expected)


def test_the_page_with_the_slider_takes_names_for_text():
    name = "<img src=x onerror=y>&\"'#{a}%41.png" if os.name != "nt" else "&'#{a}%41.png"
    save(name)
    assert restore(name, "-o", "out", "--compare") == 0
    parser, pictures, texts = HTMLParser(), [], []
    parser.handle_starttag = lambda tag, fields: pictures.extend([dict(fields)["src"]] if tag == "img" else [])
    parser.handle_data = texts.append
    parser.feed(Path("out", f"{name}.compare.html").read_text("utf-8"))
    assert [unquote(urlsplit(url).path) for url in pictures] == [f"{name}.compare.png"] * 2
    assert any(text.startswith(f"{name}: Lanczos") for text in texts)


@pytest.mark.parametrize(("fault", "code"), [(KeyboardInterrupt(), 130), (OSError(errno.ENOSPC, "No space"), 1)])
def test_a_broken_off_batch_can_be_run_again(fault, code, monkeypatch):
    for side, name in enumerate(["a.png", "b.jpg", "c.tif"], 10):
        save(f"in/{name}", size=(side, side))
    calls = itertools.count()

    def fail_the_second(descriptor):
        if next(calls) == 1:
            raise fault

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fail_the_second)
        assert restore("in", "-o", "out") == code
    assert set() < set(contents("out")) < set(contents("in"))
    assert restore("in", "-o", "out") == restore("in", "-o", "unbroken") == 0
    assert contents("out") == contents("unbroken")


@pytest.mark.parametrize("held", [0, 2**29])
def test_a_batch_gives_each_file_its_own_result(held, monkeypatch):
    monkeypatch.setattr(batch, "_LOT_FILES", 4)
    monkeypatch.setattr(batch, "_HELD_BYTES", held)
    for index in range(11):
        save(f"in/{index}.png", size=(12, 10) if index % 3 else (10, 12))
    assert restore("in", "-o", "out") == 0
    for name in contents("in"):
        alone = crwkv_sr.restore("net.pth", images.read_image(f"in/{name}"))
        assert np.abs(images.read_image(f"out/{name}") - alone.astype(int)).max() <= 1


def test_the_next_file_is_decoded_and_the_last_is_written_while_the_networks_run(monkeypatch):
    save("in/a.png", "in/b.png", "in/c.png")
    runs, meeting = itertools.count(), threading.Barrier(2, timeout=120)

    def meets(owner, name, meetings):
        original = getattr(owner, name)

        def waiting(first, *args, **options):
            for _ in range(meetings(first)):
                meeting.wait()
            return original(first, *args, **options)

        monkeypatch.setattr(owner, name, waiting)

    meets(task.Task, "write", lambda self: self.job.source.name == "a.png")
    meets(pipeline, "run_together", lambda _: 2 * (next(runs) == 1))
    meets(task.Task, "decode", lambda self: self.job.source.name == "c.png")
    monkeypatch.setattr(batch, "_LOT_FILES", 1)
    assert restore("in", "-o", "out") == 0 and not meeting.broken


def test_a_picture_that_fails_in_a_shared_call_costs_only_itself(monkeypatch, capsys):
    save("in/a.png", "in/c.png")
    Image.new("RGB", (12, 10), "red").save("in/b.png")
    forward, sizes = OmniRWKVSR.forward, []

    def overflows_on_red(self, x):
        sizes.append(len(x))
        return forward(self, x) / x[:, 1].amax((1, 2))[:, None, None, None]

    monkeypatch.setattr(OmniRWKVSR, "forward", overflows_on_red)
    assert restore("in", "-o", "out") == 1
    assert (set(contents("out")), sizes) == ({"a.png", "c.png"}, [3, 1, 1, 1])
    assert capsys.readouterr().err.count("b.png: the network overflowed") == 1


def test_running_out_of_memory_is_reported_by_file(monkeypatch, capsys):
    save("a.png", "b.png")
    monkeypatch.setattr(pipeline, "run_together", lambda *args, **options: torch.empty(2**60))
    assert restore("a.png", "b.png", "-o", "out") == 1
    assert capsys.readouterr().err.count(".png: out of memory") == 2


def test_a_fault_of_the_gpu_is_given_in_its_own_words_and_ends_the_batch(monkeypatch, capsys):
    def fail(*args, **options):
        raise torch.AcceleratorError("CUDA error: an illegal memory access was encountered\nFor debugging consider")

    save("a.png", "b.png", "c.png")
    monkeypatch.setattr(pipeline, "run_together", fail)
    assert restore("a.png", "b.png", "c.png", "-o", "out") == 1
    printed = capsys.readouterr()
    assert "a.png: CUDA error: an illegal memory access" in printed.err and "out of memory" not in printed.err
    assert "1 failed, 2 not tried" in printed.out


def test_one_file_can_be_given_a_name_and_format():
    save("a.png")
    assert restore("a.png", "-o", "big.JPG") == 0
    assert Image.open("big.JPG").format == "JPEG"


class RunsCode:
    def __reduce__(self):
        return os.mkdir, ("ran",)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing"], "no such file"),
        (["empty"], "no PNG, JPEG"),
        (["a.png", "-o", "net.pth"], "must be a folder"),
        (["a.png", "-o", "b.png", "--format", "jpg"], "does not go with"),
        (["a.png", "-o", "b.jxl"], "must end in .png"),
        (["a.png", "--scale", "0"], "the scale must"),
        (["a.png", "--scale", "nan"], "the scale must"),
        (["a.png", "--scale", "2", "--size", "9x9"], "not both"),
        (["a.png", "--size", "0x9"], "the size must"),
        (["a.png", "--strength", "50"], "from 0 to 1"),
        (["a.png", "--quality", "0"], "from 1 to 100"),
        (["a.png", "--tile", "4"], "tile size"),
        (["a.png", "--tile", "-4"], "tile size"),
        (["a.png", "--device", "gpu"], "cannot use the device"),
        (["a.png", "--device", "cuda:99"], "cannot use the device"),
        (["a.png", "--model", "sr-x5"], "sr-x4"),
        (["a.png", "--model", "a.png"], "corrupt"),
        (["a.png", "--model", "code.pth"], "holds code"),
        (["a.png", "--model", "foreign.pth"], "not the weights"),
    ],
)
def test_mistakes_get_one_line_and_write_nothing(arguments, message, capsys):
    save("a.png")
    os.mkdir("empty")
    torch.save({"params": RunsCode()}, "code.pth")
    torch.save(torch.nn.Linear(2, 2).state_dict(), "foreign.pth")
    before = set(os.listdir())
    assert restore("-o", "out", *arguments) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line and set(os.listdir()) == before


def test_restore_and_export_work_without_basicsr_or_the_libraries_of_other_formats():
    save("a.png")
    script = (
        "import sys; sys.modules.update(dict.fromkeys('basicsr cv2 imagecodecs pillow_heif tifffile'.split()));"
        "from crwkv_sr.cli import main;"
        "sys.exit(main('export net.pth -o n.safetensors'.split()) or main('restore a.png -o . -m n.safetensors "
        "--format jpg'.split()))"
    )
    path = os.pathsep.join([str(Path(images.__file__).parents[2]), *sys.path])
    subprocess.run([sys.executable, "-c", script], check=True, timeout=600, env=os.environ | {"PYTHONPATH": path})
    assert Image.open("a.jpg").size == (24, 20)
