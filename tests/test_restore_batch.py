"""`crwkv-sr restore` loses nothing."""

import errno
import itertools
import os
import re
import struct
import subprocess
import sys
import threading
import zlib
from contextlib import contextmanager
from html.parser import HTMLParser
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import unquote, urlsplit

import numpy as np
import pytest
import torch
from PIL import Image

import crwkv_sr
from crwkv_sr import images
from crwkv_sr.archs import OmniRWKVSR
from crwkv_sr.atomic import replacing
from crwkv_sr.cli import main
from crwkv_sr.files import batch, planning, record, task
from crwkv_sr.inference import pipeline


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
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


def test_an_existing_output_is_replaced_only_on_request(capsys):
    save("in/a.png", "in/b.png", "out/a.png")
    mine = contents("out")["a.png"]
    assert restore("in", "-o", "out") == restore("in", "-o", "out", "--compare") == 1
    assert set(contents("out")) == {"a.png", "b.png", "b.png.compare.png", "b.png.compare.html"}
    assert contents("out")["a.png"] == mine
    assert "a.png is already there, but has no record of what made it" in capsys.readouterr().err
    assert restore("in", "-o", "out", "--overwrite") == 0
    assert Image.open("out/a.png").size == (24, 20)


@pytest.mark.parametrize("suffix", ["png", "jpg", "webp", "tif", "bmp", "heic", "avif", "gif", "npy"])
def test_a_result_is_done_wherever_it_has_moved_until_it_or_its_input_changes(suffix, capsys):
    def outcome(code):
        assert restore("moved", "-o", "kept", *flags) == code
        return "".join(capsys.readouterr())

    save("in/a.png")
    flags = "--format", suffix, "--strip-metadata"
    assert restore("in", "-o", "out", *flags) == 0
    os.rename("in", "moved"), os.rename("out", "kept")
    result = Path(f"kept/a.{suffix}")
    whole = result.read_bytes()
    assert images.read_image(result).shape == (20, 24, 3) and "0 restored to kept, 1 already there" in outcome(0)
    result.write_bytes(whole[:99] + bytes([whole[99] ^ 1]) + whole[100:])
    assert "has been changed" in outcome(1)
    result.write_bytes(whole)
    save("moved/a.png")
    assert "was made from another input" in outcome(1) and result.read_bytes() == whole


def test_a_result_is_done_only_for_the_same_weights_and_settings(capsys):
    save("a.jpg")
    assert restore("a.jpg", "-o", "out") == 0
    before = contents("out")
    for same in "--scale 2", "--size 24x99", "--quality 95", "--strength 1", "--format jpg", "--device cpu":
        assert restore("a.jpg", "-o", "out", *same.split()) == 0
    others = "--scale 3,--strength .5,--quality 80,--strip-metadata,--ensemble,--tile 0,-m net.pth,--precision bfloat16"
    for other in others.split(","):
        assert restore("a.jpg", "-o", "out", *other.split()) == 1
    os.rename("net.pth", "renamed.pth")
    assert main(["restore", "a.jpg", "-o", "out", "-m", "renamed.pth"]) == 0
    torch.save(OmniRWKVSR(upscale=2, embed_dim=16, depths=(1,)).state_dict(), "net.pth")
    assert restore("a.jpg", "-o", "out") == 1
    assert capsys.readouterr().err.count("another model or other settings") == 9 and contents("out") == before


def test_the_record_names_nothing_and_links_no_two_pictures():
    save("in/a.jpg", "in/b.jpg")
    assert restore("in", "-o", "out") == 0
    notes = [
        re.fullmatch(rb"crwkv-sr:1:(\w{24})(\w{24})(\w{24})", data.rpartition(b"\xff\xd9")[2])
        for data in contents("out").values()
    ]
    assert len({part for note in notes for part in note.groups()}) == 6


def test_models_run_in_turn_and_a_size_is_fitted_to_each_picture():
    save("in/wide.png", size=(12, 6))
    save("in/tall.png", size=(6, 12))
    assert restore("in", "-o", "twice", "-m", "net.pth") == main(["restore", "in", "-o", "fit", "--size", "30x20"]) == 0
    assert Image.open("twice/wide.png").size == (48, 24)
    assert (Image.open("fit/wide.png").size, Image.open("fit/tall.png").size) == ((30, 15), (10, 20))


@pytest.mark.parametrize(
    "arguments",
    [
        ["in", "-o", "in"],
        ["in", "-o", "in/../in", "--format", "jpg"],
        ["in", "-o", "alias"],
        ["in", "-o", "missing/../in"],
        ["in/a.png", "-o", "in"],
        ["in/a.png", "-o", "in/a.png"],
        ["in/a.png", "-o", "missing/../in/a.png"],
        ["alias/a.png", "-o", "in"],
        ["links/a.png", "-o", "in"],
        ["in/a.png", "-o", "links"],
        ["in", "-o", "in/album"],
        ["in/a.png", "in/album/a.png", "-o", "in/album"],
    ],
    ids=" ".join,
)
def test_an_input_is_never_overwritten(arguments):
    save("in/a.png", "in/album/a.png", "in/album/other.png")
    Path("alias").symlink_to("in")
    Path("links").mkdir()
    Path("links/a.png").symlink_to("../in/a.png")
    before = contents("in")
    assert restore(*arguments, "--overwrite") != 0
    assert contents("in") == before


@pytest.mark.parametrize("output", ["in/out", "alias/out"])
def test_an_output_folder_inside_the_input_is_not_read_back(output):
    save("in/a.png", "in/sub/b.png")
    Path("alias").symlink_to("in")
    for flags in ([], [], ["--overwrite"]):
        assert restore("in", "-o", output, *flags) == 0
        assert set(contents("in/out")) == {"a.png", "sub/b.png"}


@pytest.mark.parametrize("album", ["in/2024", "in/.hidden", "alias/2024", "elsewhere"])
def test_inside_an_input_only_a_result_is_replaced(album, capsys):
    save("in/a.png", "in/b.png")
    Path("alias").symlink_to("in")
    save(f"{album}/a.png")
    Path("in/linked").symlink_to("../elsewhere") if album == "elsewhere" else None
    original = contents(album)["a.png"]
    for flags in [], ["--overwrite"], ["--overwrite", "--scale", "3"]:
        assert restore("in", "-o", album, *flags) == 1
        assert "may be an original" in (printed := capsys.readouterr().err) and "--overwrite" not in printed
    assert contents(album)["a.png"] == original and Image.open(f"{album}/b.png").width == 36


def test_results_in_an_input_folder_are_restored_again_only_when_named(capsys):
    save("in/a.png")
    for output in ["in/one", "in/two"] * 2:
        assert restore("in", "-o", output, "--compare") == 0
    assert {name.partition(".")[0] for name in contents("in")} == {"a", "one/a", "two/a"}
    assert restore("in/one", "-o", "out") == 2 and "unless named as files" in capsys.readouterr().err
    assert restore("in/one/a.png", "-o", "out") == 0 and Image.open("out/a.png").width == 48


def test_a_result_of_another_version_is_ours_but_not_done(monkeypatch, capsys):
    save("in/a.jpg")
    with monkeypatch.context() as patch:
        patch.setattr(record, "ALGORITHM", 1)
        assert restore("in", "-o", "in/out") == 0
    assert restore("in", "-o", "in/out") == 1 and "by another version" in capsys.readouterr().err
    assert restore("in", "-o", "in/out", "--overwrite") == restore("in", "-o", "in/out") == 0


def test_a_drive_without_inodes_tells_files_apart(monkeypatch):
    save("in/a.png", "in/b.png", "out/other.png")
    stat = Path.stat
    monkeypatch.setattr(Path, "stat", lambda *a, **k: os.stat_result(((found := stat(*a, **k))[0], 0, *found[2:])))
    assert restore("in", "-o", "out") == restore("in", "-o", "out", "--overwrite") == 0
    assert restore("in/a.png", "-o", "in", "--overwrite") == restore("in/a.png", "-o", "in/a.png") == 1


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


@pytest.mark.parametrize(
    "arguments", [["one/a.png", "two", "one/z.png"], ["one", "--format", "png"], ["three", "one/z.png", "--compare"]]
)
def test_two_inputs_never_land_on_one_output(arguments, capsys):
    save("one/a.png", "one/a.jpg", "two/a.png", "one/z.png", "three/a.png", "three/a.png.compare.png")
    assert restore(*arguments, "-o", "out", "--overwrite") == 1
    assert set(contents("out")) - {"z.png.compare.png", "z.png.compare.html"} == {"z.png"}
    assert capsys.readouterr().err.count("another input would also be written") == 2


def test_names_that_differ_in_case_clash_only_where_the_disk_says_so(monkeypatch, capsys):
    save("one/A.png", "two/a.png")
    if Path("one/a.png").exists():
        pytest.skip("this disk ignores case")
    assert restore("one", "two", "-o", "apart") == 0
    assert set(contents("apart")) == {"A.png", "a.png"}

    @contextmanager
    def ignoring_case(path):
        with replacing(path) as file:
            yield file
        path.with_name(path.name.lower()).hardlink_to(path)

    monkeypatch.setattr(task, "replacing", ignoring_case)
    for flags in (["--overwrite"], []):
        assert restore("one", "two", "-o", "out", *flags) == 1
        assert contents("out")["A.png"] == contents("apart")["A.png"]
        assert "also the output of another input" in capsys.readouterr().err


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


def test_an_output_that_appears_meanwhile_is_kept(monkeypatch):
    save("a.png")
    monkeypatch.setattr(pipeline, "run_together", lambda _, same, *__, **___: Path("b.png").write_text("mine") and same)
    assert restore("a.png", "-o", "b.png") == 1
    assert Path("b.png").read_text() == "mine"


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
