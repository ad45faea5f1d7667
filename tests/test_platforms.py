"""What differs on Windows, tried with stand-ins, and ~ in paths."""

import errno
import io
import sys
import warnings
from pathlib import Path
from types import SimpleNamespace

import pytest

from crwkv_sr import cli
from crwkv_sr.errors import InputError


def test_a_name_outside_the_code_page_of_redirected_output_is_escaped(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "stdout", redirected := io.TextIOWrapper(io.BytesIO(), "cp1252", write_through=True))
    monkeypatch.setattr(sys, "argv", ["crwkv-sr", "export", "sr-x2", "-o", "模.safetensors"])
    monkeypatch.setattr(cli, "_BRIEF", ())
    assert cli.main() == 0
    assert redirected.buffer.getvalue().strip() == rb"wrote \u6a21.safetensors"


def test_a_tilde_is_the_home_folder_and_a_call_leaves_the_warning_filters(tmp_path, monkeypatch):
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.chdir(tmp_path)
    assert cli.main(["export", "sr-x2", "--output=~/out/a.pth"]) == 0
    filters = list(warnings.filters)
    assert cli.main(["export", "~/out/a.pth", "--output=~/b.pth"]) == 0
    assert Path("b.pth").exists() and not Path("~").exists() and warnings.filters == filters


@pytest.fixture
def outputs(monkeypatch):
    pytest.importorskip("basicsr")
    from crwkv_sr.training import outputs

    monkeypatch.setattr(outputs, "sys", SimpleNamespace(platform="win32"))
    return outputs


def test_a_printed_command_is_quoted_for_cmd(outputs):
    assert outputs.command_line(["-m", r"C:\R&D\a.pth", "a b", r"C:\a.pth"]) == r'-m "C:\R&D\a.pth" "a b" C:\a.pth'


def test_a_second_run_of_one_name_is_kept_out_on_windows(outputs, tmp_path, monkeypatch):
    def locking(*_):
        raise OSError(errno.EACCES, "Permission denied")

    monkeypatch.setitem(sys.modules, "msvcrt", SimpleNamespace(locking=locking, LK_NBLCK=2))
    with pytest.raises(InputError, match="in use"), outputs.claimed(tmp_path, afresh=True):
        pass
