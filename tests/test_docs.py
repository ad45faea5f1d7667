"""The manual's examples run, on small stand-ins for the files that they name, and its links lead somewhere."""

import re
import shlex
import shutil
import sys
from pathlib import Path

import pytest
import skimage.data
import torch
import yaml
from PIL import Image

import crwkv_sr
from crwkv_sr import images
from crwkv_sr.archs import CRWKV, OmniRWKVSR
from crwkv_sr.cli import build_parser, main
from crwkv_sr.training import options

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), ROOT / "datasets/README.md"])
# These take minutes, or need a download or another project's checkout. Their flags and recipes are checked.
NOT_RUN = re.compile(r"crwkv-sr (bench|link|train -opt bundled_|ablate -opt crwkv_shifts|prepare (DOWNLOAD|SIDD_))")
SHORT = {"train:total_iter": 2, "train:warmup_iter": 1, "datasets:train:batch_size_per_gpu": 1}
QUICK = {"info": ["--no-timing"], "ablate": ["--seeds", "1"]}
SETS = "train val Set5/HR Urban100/HR Urban100_10/HR DF2K/train CC15/gt CC15/noisy SIDD_val_40/gt SIDD_val_40/noisy"


def blocks(*languages):
    return [
        pytest.param(code, id=f"{page.relative_to(ROOT)}-{number}")
        for page in PAGES
        if page.name != "own-networks.md"  # whose examples build on each other; test_own_code.py runs them
        for number, (language, code) in enumerate(re.findall(r"(?ms)^```(\w+)\n(.*?)^```", page.read_text("utf-8")))
        if language in languages
    ]


def commands(block):
    lines = (line.partition(" > ")[0] for line in block.replace("\\\n", " ").splitlines())
    return [shlex.split(line, comments=True) for line in lines if line.startswith("crwkv-sr ")]


def pictures(folder, side, names=("a.png", "b.png"), suffix=""):
    folder.mkdir(parents=True, exist_ok=True)
    for name, photo in zip(names, (skimage.data.chelsea(), skimage.data.coffee()), strict=True):
        Image.fromarray(photo[:288, :288]).resize((side, side)).save(folder / f"{name}{suffix}")


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    root = tmp_path_factory.mktemp("manual")
    for name in (*(f"datasets/{name}" for name in SETS.split()), "photos/train", "photos/val", "noisy"):
        pictures(root / name, 96)
    pictures(root / "sharp", 64)
    pictures(root / "blurred", 32)
    pictures(root / "HR", 96, ("baby", "bird"), ".png")
    pictures(root / "LR", 24, ("baby", "bird"), "x4.png")
    shutil.copy(root / "HR/baby.png", root / "large.png")
    shutil.copy(root / "LR/babyx4.png", root / "small.png")
    Image.open(root / "small.png").save(root / "photo.jpg")
    assert main(["restore", str(root / "photo.jpg"), "-o", str(root / "IMG_0001.HEIC"), "--scale", "1"]) == 0
    assert images.read_image(root / "IMG_0001.HEIC").shape == (24, 24, 3)
    assert main(["prepare", str(root / "datasets/SIDD_val_40"), "-o", str(root / "datasets/SIDD_val")]) == 0

    (root / "experiments/run/models").mkdir(parents=True)
    for name in ("mine", "SwinIR_x4", "net_g_latest", "experiments/run/models/net_g_best"):
        torch.save(OmniRWKVSR(embed_dim=16, depths=(1,)).state_dict(), root / f"{name}.pth")
    torch.save(CRWKV(dim=16, num_blocks=(1, 0, 0, 1), num_refinement_blocks=0).state_dict(), root / "Restormer.pth")
    shutil.copy(options.find_options("crwkv_short"), root / "mine.yml")
    return root


@pytest.fixture
def manual(files, tmp_path, monkeypatch):
    """A copy of those files as the working directory, with every training run cut to two steps."""
    monkeypatch.chdir(shutil.copytree(files, tmp_path / "work"))
    monkeypatch.delenv("CRWKV_SR_DATA", raising=False)
    override = options._override

    def shortened(opt, overrides):
        override(opt, overrides)
        if "train" in opt:
            override(opt, [f"{key}={value}" for key, value in SHORT.items()])

    monkeypatch.setattr(options, "_override", shortened)


@pytest.mark.parametrize("block", [block for block in blocks("bash", "sh") if commands(block.values[0])])
@pytest.mark.usefixtures("manual")
def test_commands(block):
    for command in commands(block):
        arguments = build_parser().parse_args(command[1:])
        if not NOT_RUN.match(" ".join(command)):
            assert main([*command[1:], *QUICK.get(arguments.command, [])]) == 0, command
        elif arguments.command == "train":
            options.read_options(arguments.opt, is_train=True, overrides=arguments.force_yml)
        elif arguments.command == "ablate":
            assert options.find_options(arguments.opt, ["ablations"]).exists()


@pytest.mark.parametrize("code", blocks("python"))
@pytest.mark.usefixtures("manual")
def test_python(code, monkeypatch):
    if "onnxruntime" in code:
        assert main(["export", "sr-x4", "-o", "sr-x4.onnx"]) == 0
    if 'ops.using("triton")' in code and "triton" not in crwkv_sr.ops.available_backends("cpu"):
        pytest.skip("needs Triton's interpreter")
    monkeypatch.setattr(sys, "argv", ["train.py", "-opt", "stock.yml"])
    stock = yaml.safe_load(options.find_options("omnirwkvsr_small").read_bytes())
    stock["train"] |= {"total_iter": 2, "warmup_iter": 1}
    Path("stock.yml").write_text(yaml.safe_dump(stock))
    network = CRWKV(dim=16, num_blocks=(0, 0, 0, 1), num_refinement_blocks=0)
    exec(code, {"network": network, "image": torch.rand(1, 3, 8, 8)})


@pytest.mark.parametrize("text", blocks("yaml"))
@pytest.mark.usefixtures("manual")
def test_option_files(text):
    """A fragment is tried in its place in a small recipe."""
    given, opt = yaml.safe_load(text), yaml.safe_load(options.find_options("omnirwkvsr_small").read_bytes())
    if "rows" in given:
        from crwkv_sr.studies.variants import plan

        Path("example.yml").write_text(text)
        assert len(plan("example.yml").variants) == len(given["rows"])
        return
    if "sources" in given:
        given = {"datasets": {"train": given | {"type": "RestorationDataset", "batch_size_per_gpu": 1}}}
    Path("example.yml").write_text(yaml.safe_dump(given if "name" in given else opt | given))
    assert options.read_options("example.yml", is_train=True)["datasets"]["train"]["phase"] == "train"


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", re.sub(r"(?ms)^```.*?^```", "", page.read_text("utf-8")))
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links(page):
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", page.read_text("utf-8")):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists() and (not anchor or anchor in anchors(target)), link
