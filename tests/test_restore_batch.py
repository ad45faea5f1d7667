"""`crwkv-sr restore` loses nothing."""

import errno
import os
import struct
import subprocess
import sys
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from crwkv_sr import images
from crwkv_sr.archs import OmniRWKVSR
from crwkv_sr.cli import main
from crwkv_sr.inference import batch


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
    for stray in ("notes.txt", "Thumbs.db", ".DS_Store", "._a.png", "clip.mov", "B.CR2"):
        Path("in", stray).write_text("stray")
    assert restore("in/", "single.jpeg", "./single.jpeg", "-o", "new/out") == 0
    assert set(contents("new/out")) == {*photos, "single.jpeg"}
    assert {Image.open(Path("new/out", name)).size for name in photos} == {(24, 20)}
    printed = capsys.readouterr()
    assert printed.out.startswith("6 restored") and "100%" in printed.err and "file 6/6, tile 1/1" in printed.err


def test_bad_files_are_named_and_the_rest_go_on(capsys):
    cut = ["cut.jpg", "cut.png", "cut.webp", "cut.tif", "cut.bmp"]
    save("in/z.png", *(f"in/{name}" for name in cut), size=(64, 64))
    for name in cut:
        os.truncate(f"in/{name}", os.path.getsize(f"in/{name}") * 3 // 4)
    for name in ("pages.tif", "animated.png", "animated.webp"):
        save(f"in/{name}", save_all=True, append_images=[Image.new("RGB", (12, 10))])
    Image.new("CMYK", (8, 8)).save("in/print.jpg")
    Image.new("F", (8, 8)).save("in/float.tif")
    for name in ("empty.png", "phone.HEIC", "only-raw.nef"):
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
    monkeypatch.delattr(images, "decode")
    assert restore("a.png", "-o", "out", *flags) == 1
    assert message in capsys.readouterr().err


def test_an_existing_output_is_replaced_only_on_request(capsys):
    save("in/a.png", "in/b.png", "out/a.png")
    mine = contents("out")["a.png"]
    assert restore("in", "-o", "out", "--compare") == restore("in", "-o", "out") == 0
    assert contents("out")["a.png"] == mine and "2 already there" in capsys.readouterr().out
    assert restore("in", "-o", "out", "--overwrite") == 0
    assert Image.open("out/a.png").size == (24, 20)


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


@pytest.mark.parametrize(
    "arguments", [["one/a.png", "two", "one/z.png"], ["one", "--format", "png"], ["three", "one/z.png", "--compare"]]
)
def test_two_inputs_never_land_on_one_output(arguments, capsys):
    save("one/a.png", "one/a.jpg", "two/a.png", "one/z.png", "three/a.png", "three/a.png.compare.png")
    assert restore(*arguments, "-o", "out", "--overwrite") == 1
    assert set(contents("out")) - {"z.png.compare.png"} == {"z.png"}
    assert capsys.readouterr().err.count("another input would also be written") == 2


def test_names_that_differ_in_case_clash_only_where_the_disk_says_so(monkeypatch, capsys):
    save("one/A.png", "two/a.png")
    if Path("one/a.png").exists():
        pytest.skip("this disk ignores case")
    assert restore("one", "two", "-o", "apart") == 0
    assert set(contents("apart")) == {"A.png", "a.png"}

    def write_ignoring_case(path, content):
        path.write_bytes(content)
        path.with_name(path.name.lower()).hardlink_to(path)

    monkeypatch.setattr(batch, "_write", write_ignoring_case)
    for flags in (["--overwrite"], []):
        assert restore("one", "two", "-o", "out", *flags) == 1
        assert contents("out")["A.png"] == contents("apart")["A.png"]
        assert "also the output of another input" in capsys.readouterr().err


@pytest.mark.parametrize(("fault", "code"), [(KeyboardInterrupt(), 130), (OSError(errno.ENOSPC, "No space"), 1)])
def test_a_broken_off_batch_can_be_run_again(fault, code, monkeypatch):
    save("in/a.png", "in/b.jpg", "in/c.tif")
    calls = []

    def fail_the_second(descriptor):
        calls.append(descriptor)
        if len(calls) == 2:
            raise fault

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fail_the_second)
        assert restore("in", "-o", "out") == code
    assert {"a.png"} <= set(contents("out")) <= {"a.png", "c.tif"}
    assert restore("in", "-o", "out") == restore("in", "-o", "unbroken") == 0
    assert contents("out") == contents("unbroken")


def test_an_output_that_appears_meanwhile_is_kept(monkeypatch):
    save("a.png")
    monkeypatch.setattr(batch, "restore", lambda net, image, **options: Path("b.png").write_text("mine") and image)
    assert restore("a.png", "-o", "b.png") == 0
    assert Path("b.png").read_text() == "mine"


def test_running_out_of_memory_is_reported_by_file(monkeypatch, capsys):
    save("a.png", "b.png")
    monkeypatch.setattr(batch, "restore", lambda *args, **options: torch.empty(2**60))
    assert restore("a.png", "b.png", "-o", "out") == 1
    assert capsys.readouterr().err.count(".png: out of memory") == 2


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
        (["a.png", "-o", "b.avif"], "must end in .png"),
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


def test_restore_and_export_work_without_basicsr():
    save("a.png")
    script = (
        "import sys; sys.modules['basicsr'] = None; from crwkv_sr.cli import main;"
        "sys.exit(main('export net.pth -o n.safetensors'.split()) or main('restore a.png -o . -m n.safetensors "
        "--format bmp'.split()))"
    )
    path = os.pathsep.join([str(Path(images.__file__).parents[1]), *sys.path])
    subprocess.run([sys.executable, "-c", script], check=True, timeout=600, env=os.environ | {"PYTHONPATH": path})
    assert Image.open("a.bmp").size == (24, 20)
