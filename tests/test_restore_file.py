"""Restoring from a program of one's own: `restore_file`, bytes, and the node for ComfyUI."""

import io
import runpy
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from picture_files import ALL, ICC, camera_exif, made, photo, resizer
from picture_files import restore as restore
from PIL import Image

import crwkv_sr
from crwkv_sr.errors import InputError
from crwkv_sr.images import open_picture


@pytest.mark.parametrize("suffix", ALL)
def test_a_call_writes_what_the_command_does_and_so_do_bytes(restore, tmp_path, suffix):
    source = made(tmp_path, suffix, icc=ICC, exif=camera_exif(6)[6:], orientation=6)
    expected = restore(source, scale=2).read_bytes()
    assert crwkv_sr.restore_file(tmp_path / "net.pth", source, tmp_path / "mine") == []
    assert (tmp_path / "mine" / source.name).read_bytes() == expected
    ours, theirs = (open_picture(data, "") for data in (crwkv_sr.restore(resizer(2), source.read_bytes()), expected))
    assert (ours.header, ours.metadata) == (theirs.header, theirs.metadata) and (ours.load() == theirs.load()).all()


def test_a_call_guards_files_as_the_command_does(tmp_path):
    source, net = made(tmp_path, "jpg", exif=camera_exif()[6:]), resizer()
    with pytest.raises(InputError, match="would overwrite an input"):
        crwkv_sr.restore_file(net, source, source, overwrite=True)
    assert crwkv_sr.restore_file(net, source, tmp_path / "b.bmp") == ["EXIF"]
    with torch.no_grad():
        next(net.parameters()).add_(1)
    with pytest.raises(InputError, match="another model"):
        crwkv_sr.restore_file(net, source, tmp_path / "b.bmp")
    with pytest.raises(InputError, match="no such file"):
        crwkv_sr.restore_file(net, tmp_path, tmp_path / "out")


def test_bytes_take_a_format_and_name_what_it_lacks(tmp_path, caplog):
    data = made(tmp_path, "png", photo(3, np.uint16), exif=camera_exif()[6:]).read_bytes()
    result = crwkv_sr.restore(resizer(), bytearray(data), format="jpg", quality=80, strip_metadata=True)
    assert Image.open(io.BytesIO(result)).format == "JPEG" and b"Acme" not in result
    assert caplog.messages == ["not carried over: bits beyond 8"]
    for options, message in ({"format": "jxl"}, "cannot be written"), ({"quality": 0}, "from 1 to 100"):
        with pytest.raises(InputError, match=message):
            crwkv_sr.restore(resizer(), data, **options)
    with pytest.raises(InputError, match="the image: damaged"):
        crwkv_sr.restore(resizer(), b"")


@pytest.mark.parametrize("suffix", ["png", "avif", "heic"])
def test_no_route_returns_hdr_washed_out(tmp_path, suffix):
    path = made(tmp_path, suffix, photo(3, np.uint16), cicp=(9, 16))
    opened = pytest.importorskip("pillow_heif").open_heif(path).to_pillow() if suffix == "heic" else Image.open(path)
    for image in path, opened:
        with pytest.raises(InputError, match="HDR"):
            crwkv_sr.restore(resizer(), image)
    assert open_picture(crwkv_sr.restore(resizer(), path.read_bytes()), "").metadata.cicp == (9, 16)


def test_threads_leave_the_warning_filters_alone(tmp_path, monkeypatch):
    data = made(tmp_path, "jpg").read_bytes()
    torch.save(resizer().state_dict(), tmp_path / "net.pth")
    crwkv_sr.restore(tmp_path / "net.pth", data)
    before = list(warnings.filters)
    with monkeypatch.context() as patch, ThreadPoolExecutor(3) as pool:
        patch.delattr(warnings, "catch_warnings")  # which is not safe among threads
        assert len(set(pool.map(crwkv_sr.restore, [tmp_path / "net.pth"] * 6, [data] * 6))) == 1
    assert warnings.filters == before


def test_all_but_heic_works_without_pillow_heif(tmp_path, monkeypatch):
    files = {suffix: made(tmp_path, suffix).read_bytes() for suffix in ALL}
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    monkeypatch.delitem(sys.modules, "crwkv_sr.images.heic")
    with pytest.raises(InputError, match="HEIC needs pillow-heif"):
        crwkv_sr.restore(resizer(), files.pop("heic"))
    assert {open_picture(crwkv_sr.restore(resizer(2), data), "").header.width for data in files.values()} == {80}


def test_the_comfyui_node_takes_and_gives_comfyuis_images(monkeypatch):
    steps = []
    bar = SimpleNamespace(update_absolute=lambda done, total: steps.append((done, total)))
    devices = SimpleNamespace(get_torch_device=lambda: "cpu", intermediate_device=lambda: "cpu")
    comfy = SimpleNamespace(model_management=devices, utils=SimpleNamespace(ProgressBar=lambda total: bar))
    for name in "comfy", "comfy.model_management", "comfy.utils":
        monkeypatch.setitem(sys.modules, name, comfy)
    (node,) = runpy.run_path(Path(__file__).parents[1] / "examples/comfyui_crwkv_sr.py")["NODE_CLASS_MAPPINGS"].values()
    assert "sr-x2" in node.INPUT_TYPES()["required"]["model"][0]
    batch = torch.from_numpy(photo() / np.float32(255)).expand(2, -1, -1, -1)
    (result,) = getattr(node(), node.FUNCTION)(image=batch, model="sr-x2", scale=0, strength=1)
    assert result.shape == (2, 48, 80, 3) and (result[:, ::2, ::2] - batch).abs().mean() < 0.02 and steps[-1] == (2, 2)
