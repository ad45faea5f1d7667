"""A user's own code in every command, and checkpoints that say what they are."""

import json
import re
import shlex
import shutil
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from basicsr.utils.registry import ARCH_REGISTRY, DATASET_REGISTRY
from PIL import Image
from runs import OMNI, photo, refusal, score, train, write_options
from torch.utils.data import DataLoader

import crwkv_sr
from crwkv_sr import importing, ops
from crwkv_sr.archs import OmniRWKVSR
from crwkv_sr.checkpoints.reading import read
from crwkv_sr.cli import main
from crwkv_sr.errors import InputError
from crwkv_sr.training import loader

PAGE = (Path(__file__).parents[1] / "docs/own-networks.md").read_text("utf-8")
LATEST = "experiments/run/models/net_g_latest.pth"
ONE_STEP = {"train__total_iter": 1, "datasets__val": None, "val": None}
SNAKE = """
from basicsr.utils.registry import ARCH_REGISTRY
from crwkv_sr.archs import OmniRWKVSR

def turned(image, axes):
    return image.flip(axes)

@ARCH_REGISTRY.register()
class Snake(OmniRWKVSR):
    def __init__(self, axes=(2,), **arguments):
        super().__init__(**arguments)
        self.axes = list(axes)

    def forward(self, image):
        return turned(super().forward(turned(image, self.axes)), self.axes)

@ARCH_REGISTRY.register()
def muted(**arguments):
    net = OmniRWKVSR(**arguments)
    net.head.register_forward_hook(lambda _, __, output: 0.5 * output)
    return net
"""


@pytest.fixture(autouse=True)
def new_process(workspace, monkeypatch):
    """Nothing that a test imports or registers outlasts it."""
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(importing, "_imported", {})
    for registry in (ARCH_REGISTRY, DATASET_REGISTRY):
        monkeypatch.setattr(registry, "_obj_map", dict(registry._obj_map))
    Path("snake.py").write_text(SNAKE)
    yield
    for module in importing._imported.values():
        sys.modules.pop(module.__name__, None)


def same_output(first, second):
    image = torch.rand(1, 3, 9, 10)
    with torch.no_grad(), ops.plain():
        return torch.allclose(first(image), second(image), atol=1e-6)


def test_the_manuals_mixer_trains_is_ablated_restores_and_exports(monkeypatch):
    onnxruntime = pytest.importorskip("onnxruntime")
    monkeypatch.delenv("CRWKV_SR_DATA", raising=False)
    Path("axial.py").write_text(re.search(r"(?ms)^```python\n(.*?)^```", PAGE)[1])
    shutil.copytree("gt", "datasets/train"), shutil.copytree("lq", "datasets/val")
    photo(0).save("photo.jpg")
    short = ["--force_yml", "train:total_iter=2", "train:warmup_iter=1", "datasets:train:gt_size=32"]
    quick = {"train": short, "ablate": [*short, "--seeds", "1"]}
    for line in re.search(r"(?ms)^```bash\n(.*?)^```", PAGE)[1].splitlines():
        _, command, *flags = shlex.split(line)
        assert main([command, *flags, *quick.get(command, [])]) == 0, line
    table = Path("results/omnirwkvsr_short_ablation/ablation.md").read_text("utf-8")
    assert re.findall(r"(?m)^\| (base|network_g:type=AxialSR) \| ([\d,]+) ", table) == re.findall(
        r"(?m)^\| (base|network_g:type=AxialSR) \| ([\d,]+) ", PAGE
    )
    assert "AxialSR" in table and Image.open("large/photo.jpg").size == (128, 128)

    session, wide = onnxruntime.InferenceSession("axial.onnx"), torch.rand(1, 3, 3, 1500)
    assert json.loads(session.get_modelmeta().custom_metadata_map["crwkv_sr"])["network"]["type"] == "AxialSR"
    with torch.no_grad():
        expected = crwkv_sr.load("experiments/axial/models/net_g_latest.pth")(wide)
    np.testing.assert_allclose(session.run(None, {"image": wide.numpy()})[0], expected, atol=1e-4)


@pytest.mark.parametrize("network", [{"type": "Snake", "axes": [3]}, {"type": "muted"}])
def test_a_variant_with_its_parents_tensors_is_rebuilt_as_itself(network, capsys):
    assert train("--import", "snake.py", network_g=OMNI | network, **ONE_STEP) == 0
    arguments = OMNI | network
    expected = ARCH_REGISTRY.get(arguments.pop("type"))(**arguments)
    expected.load_state_dict(torch.load(LATEST)["params_ema"])
    for name in ("a.pth", "a.safetensors"):
        assert main(["export", LATEST, "-o", name]) == 0
        assert same_output(crwkv_sr.load(name), expected)
    assert f"a {network['type']}, not of a plain OmniRWKVSR" in refusal(score(network_g=OMNI), capsys)
    assert score("-m", LATEST, network_g=OMNI) == 0
    assert main(["info", LATEST, "--no-timing"]) == 0
    assert capsys.readouterr().out.count(network["type"]) == 2
    assert score(network_g=OMNI | network) == 0
    if "axes" in network:
        assert "axes: [3], but network_g has [2]" in refusal(score(network_g=OMNI | {"type": "Snake"}), capsys)


def test_a_subclass_names_itself_in_a_bare_state_dict_and_starts_from_its_parent():
    importing.import_code(["snake"])
    arguments = {key: value for key, value in OMNI.items() if key != "type"}
    parent, snake = OmniRWKVSR(**arguments), ARCH_REGISTRY.get("Snake")([2, 3], **arguments)
    snake.load_state_dict(parent.state_dict())
    with pytest.raises(RuntimeError, match="Snake"):
        parent.load_state_dict(snake.state_dict())
    torch.save({"params": snake.state_dict()}, "stock.pth")
    assert same_output(crwkv_sr.load("stock.pth"), snake) and not same_output(parent, snake)


def test_a_checkpoint_imports_nothing_and_names_the_class_that_it_needs():
    Path("Planted.py").write_text("open('ran', 'w')")
    stated = json.dumps({"network": {"type": "Planted"}, "classes": ["Planted", "OmniRWKVSR"]})
    torch.save({"params": crwkv_sr.load("sr-x2").state_dict(), "crwkv_sr": stated}, "net.pth")
    with pytest.raises(InputError, match=r"is a Planted, which is not registered.*--import"):
        crwkv_sr.load("net.pth")
    assert not Path("ran").exists()


def test_any_registered_network_restores_any_size_and_says_how_it_was_trained():
    network = {"type": "RRDBNet", "num_in_ch": 3, "num_out_ch": 3, "scale": 2, "num_feat": 4, "num_block": 1}
    sources = [{"dataroot_gt": "gt", "degradation": "lanczos"}, {"dataroot_gt": "gt", "weight": 2}]
    data = {"type": "RestorationDataset", "sources": sources, "degradation": "bicubic", "value_range": [0, 200]}
    data |= {"gt_size": 16, "batch_size_per_gpu": 1}
    assert train(network_g=network, datasets__train=data, **ONE_STEP) == 0
    about = read(LATEST).description
    assert (about.network, about.scale, about.degradation, about.value_range) == (network, 2, "bicubic", [0, 200])
    assert crwkv_sr.restore(LATEST, np.zeros((5, 7, 3), np.uint8)).shape == (10, 14, 3)


def test_an_ablation_notices_an_edit_to_the_code_that_a_row_uses(capsys):
    changes = {"network_g": OMNI, "train__total_iter": 1, "imports": ["snake.py"]}
    command = ["ablate", "-opt", write_options(**changes), "--vary", "network_g:type=Snake"]
    assert main(command) == 0
    Path("snake.py").write_text(SNAKE.replace("0.5 *", "0.25 *") + "# a remark")
    assert main(command) == 0
    Path("snake.py").write_text(SNAKE.replace("image.flip(axes)", "image"))
    assert "in the imported code, turned changed" in refusal(main(command), capsys)


def test_a_spawned_worker_has_the_code_that_an_option_file_imports(monkeypatch):
    Path("paper").mkdir()
    Path("paper/random.py").write_text("""
import torch
from basicsr.utils.registry import DATASET_REGISTRY

@DATASET_REGISTRY.register()
class Flat(torch.utils.data.Dataset):
    def __init__(self, opt): self.opt = opt
    def __len__(self): return 4
    def __getitem__(self, index): return {"lq": torch.zeros(3, 4, 4), "gt": torch.ones(3, 8, 8)}
""")  # named as a module of Python's own
    monkeypatch.setattr(loader, "DataLoader", partial(DataLoader, multiprocessing_context="spawn"))
    data = {"type": "Flat", "batch_size_per_gpu": 2, "num_worker_per_gpu": 1}
    file = write_options(file="paper/run.yml", imports=["random.py"], datasets__train=data, **ONE_STEP)
    assert main(["train", "-opt", file]) == 0


@pytest.mark.parametrize(
    ("name", "words"),
    [("absent.py", "no such Python file"), ("absent", "No module named"), ("broken.py", "broken.py, line 2")],
)
def test_code_that_cannot_be_imported_gets_one_line(name, words, capsys):
    Path("broken.py").write_text("x = 1\nx.y")
    assert words in refusal(main(["info", "sr-x2", "--import", name]), capsys)


def test_weights_from_before_batch_norm_counted_its_batches_are_taken():
    @ARCH_REGISTRY.register()
    class Normed(torch.nn.Sequential):
        def __init__(self):
            super().__init__(torch.nn.Conv2d(3, 12, 1), torch.nn.BatchNorm2d(12), torch.nn.PixelShuffle(2))

    torch.save({key: value for key, value in Normed().state_dict().items() if "tracked" not in key}, "old.pth")
    assert score(network_g={"type": "Normed"}, path__pretrain_network_g="old.pth") == 0
