"""What `crwkv-sr restore` takes for done, and what it may replace."""

import os
import re
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from batches import contents, restore, save, settle_in
from PIL import Image

from crwkv_sr import images
from crwkv_sr.archs import OmniRWKVSR
from crwkv_sr.atomic import replacing
from crwkv_sr.cli import main
from crwkv_sr.files import record, task
from crwkv_sr.inference import pipeline


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    settle_in(tmp_path, monkeypatch)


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


def test_an_output_that_appears_meanwhile_is_kept(monkeypatch):
    save("a.png")
    monkeypatch.setattr(pipeline, "run_together", lambda _, same, *__, **___: Path("b.png").write_text("mine") and same)
    assert restore("a.png", "-o", "b.png") == 1
    assert Path("b.png").read_text() == "mine"
