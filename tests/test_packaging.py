"""The package as users install it. Nothing is downloaded: builds use this environment, installs skip dependencies."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

ROOT = Path(__file__).parents[1]
INSTALLED_AS = {"crwkv_sr": "crwkv_sr", "kernels": "crwkv_sr/kernels", "options": "crwkv_sr/options"}
CHECKOUT_ONLY = {"crwkv_sr/kernels/__init__.py", "crwkv_sr/options/__init__.py"}
PIP_INSTALL = [
    sys.executable,
    "-m",
    "pip",
    "install",
    "--no-deps",
    "--no-index",
    "--no-build-isolation",
    "--no-compile",
]


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, timeout=900, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def files(folder):
    return {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A copy to build in, since setuptools leaves files behind and packs stale ones from an earlier build."""
    copy = tmp_path_factory.mktemp("source")
    for folder in INSTALLED_AS:
        shutil.copytree(ROOT / folder, copy / folder, ignore=shutil.ignore_patterns("__pycache__", ".*"))
    for name in ("setup.cfg", "pyproject.toml", "MANIFEST.in", "LICENSE", *ROOT.glob("*.md")):
        shutil.copy(ROOT / name, copy)
    return copy


@pytest.fixture(scope="module")
def expected(source):
    return {
        f"{destination}/{name}"
        for folder, destination in INSTALLED_AS.items()
        for name in files(source / folder)
        if f"{folder}/{name}" not in CHECKOUT_ONLY
    }


@pytest.fixture(scope="module")
def wheel(source, tmp_path_factory):
    """Built from the source distribution, so a file missing from either is missing here."""
    pytest.importorskip("build")
    dist = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", dist, source)
    (path,) = dist.glob("*-py3-none-any.whl")
    return path


def test_the_wheel_holds_the_tree_and_nothing_else(wheel, expected):
    with zipfile.ZipFile(wheel) as archive:
        assert {name for name in archive.namelist() if ".dist-info/" not in name} == expected


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_a_git_url_installs_the_same_files(source, expected, tmp_path):
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.org", "-c", "commit.gpgsign=false"]
    for step in (["init"], ["add", "."], ["commit", "-m", "All"]):
        run(*git, *step, cwd=source)
    run(*PIP_INSTALL, "--target", tmp_path, f"git+{source.as_uri()}")
    assert {f"crwkv_sr/{name}" for name in files(tmp_path / "crwkv_sr")} == expected


def test_hugging_faces_package_names_are_not_hidden():
    assert not [name for name in ("kernels", "datasets", "options") if (ROOT / name / "__init__.py").exists()]


def test_it_trains_when_installed_outside_the_checkout(wheel, tmp_path):
    pytest.importorskip("basicsr")
    site, work = tmp_path / "site", tmp_path / "work"
    run(*PIP_INSTALL, "--target", site, wheel)
    (work / "photos").mkdir(parents=True)
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (40, 40, 3), np.uint8)).save(work / "photos/a.png")
    overrides = [
        "datasets:train:dataroot_gt=photos",
        "datasets:train:gt_size=16",
        "network_g:num_blocks=[0, 0, 0, 1]",  # the fewest kernels to compile, with a block's among them
        "train:total_iter=2",
        "train:warmup_iter=1",
    ]
    environment = {**os.environ, "PYTHONPATH": str(site), "NUMBA_OPT": "0"}  # unoptimised kernels compile sooner
    environment.pop("NUMBA_CACHE_DIR", None)
    command = [site / "bin/crwkv-sr", "train", "-opt", "crwkv_small", "--force_yml", "num_gpu=0", *overrides]
    run(*command, cwd=work, env=environment)

    assert list(work.glob("experiments/*/models/net_g_latest.pth"))
    compiled = {path.name.partition(".")[0] for path in (site / "crwkv_sr/kernels").rglob("*.nbi")}
    assert "channel_mix" in compiled, "the installed kernels are not the ones that ran"
