"""Registration, and BasicSR's own pipelines with the plugin: after `import crwkv_sr`, and after `link`."""

import os
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import basicsr
import pytest
import torch
import yaml
from basicsr.utils import registry
from PIL import Image
from runs import CRWKV, OMNI, PAIRS, PATCHES, TEST, assert_identical, photo, refusal, weights, write_options

import crwkv_sr
from crwkv_sr import registration, repairs
from crwkv_sr.cli import main
from crwkv_sr.errors import InputError

REPOSITORY = Path(__file__).parents[1]

pytestmark = pytest.mark.usefixtures("workspace")


def python(code, *path):
    env = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, path))}
    result = subprocess.run([sys.executable, "-c", code], env=env, capture_output=True, text=True, timeout=900)
    assert result.returncode == 0, result.stderr[-3000:]
    return result.stdout


@pytest.fixture
def stock(monkeypatch):
    """Runs one of BasicSR's pipelines on an option file."""

    def run(pipeline, file):
        monkeypatch.setattr(sys, "argv", ["basicsr", "-opt", file])
        pipeline(str(Path.cwd()))

    return run


def test_everything_is_registered_and_the_hosts_names_stay(monkeypatch):
    names = {
        name
        for kind in ("ARCH", "MODEL", "DATASET", "LOSS", "METRIC")
        for name, entry in getattr(registry, f"{kind}_REGISTRY")
        if entry.__module__.startswith("crwkv_sr.")
    }
    assert names == {
        "CRWKV",
        "OmniRWKVSR",
        "RestorationModel",
        "RestorationDataset",
        "PSNRLoss",
        "FFTLoss",
        "FeatureCritic",
        "FeatureLoss",
        "GridLoss",
        "LineLoss",
        "ToneLoss",
        "calculate_dists",
        "calculate_lpips",
        "calculate_ssim_3d",
    }
    monkeypatch.setitem(registry.LOSS_REGISTRY._obj_map, "PSNRLoss", torch.nn.MSELoss)
    registration.register()
    registration.require_basicsr()
    assert registry.LOSS_REGISTRY.get("PSNRLoss") is torch.nn.MSELoss


@pytest.mark.parametrize(
    "imports",
    [
        "import crwkv_sr, sys; assert not {'basicsr', 'torch'} & set(sys.modules); import basicsr",
        "from crwkv_sr.models import RestorationModel",  # whose package is half imported when BasicSR is
        f"import runpy; runpy.run_path({repairs.__file__!r})['mend_imports'](); import basicsr, crwkv_sr",
    ],
    ids=["plugin first", "from inside the plugin", "BasicSR first"],
)
def test_any_order_of_imports_registers(imports):
    code = f"""{imports}
import sys
from basicsr.utils.registry import ARCH_REGISTRY, MODEL_REGISTRY
print(ARCH_REGISTRY.get("CRWKV").__name__, MODEL_REGISTRY.get("RestorationModel").__name__)
print([part for part in (*sys.meta_path, sys.modules["basicsr"].__loader__) if "registration" in repr(part)])
"""
    assert python(code, REPOSITORY) == "CRWKV RestorationModel\n[]\n"


def test_a_python_without_distutils_is_mended(monkeypatch):
    for name in ("distutils", "distutils.version"):
        monkeypatch.setitem(sys.modules, name, None)  # so that what was there comes back afterwards
        del sys.modules[name]
    monkeypatch.setattr("importlib.util.find_spec", lambda _: None)
    repairs.mend_imports()
    from distutils.version import LooseVersion

    assert "distutils" not in sys.modules
    assert LooseVersion("0.29.1+cu130") >= LooseVersion("0.9.0")


@pytest.mark.parametrize(("network", "scale"), [(OMNI, 2), (CRWKV, 1)], ids=["OmniRWKVSR", "CRWKV"])
def test_the_networks_train_on_stock_parts(network, scale, stock, monkeypatch):
    """SRModel with EMA, and PairedImageDataset on one LMDB for training and validation, with a worker."""
    if scale == 1:
        for index in range(6):
            photo(index).point(lambda level: level * 0.8).save(f"lq/{index:04d}.png")
    for side in ("gt", "lq"):
        assert main(["prepare", side, "-o", f"packed_{side}"]) == 0
    packed = (
        PAIRS
        | {f"dataroot_{side}": f"packed_{side}/gt.lmdb" for side in ("gt", "lq")}
        | {"io_backend": {"type": "lmdb"}}
    )
    scores = []
    monkeypatch.setattr(
        basicsr.models.sr_model.SRModel,
        "_log_validation_metric_values",
        lambda model, *_: scores.append(model.metric_results["psnr"]),
    )
    file = write_options(
        model_type="SRModel",
        network_g=network,
        scale=scale,
        datasets__train=packed | PATCHES | {"name": "photos", "num_worker_per_gpu": 1, "dataset_enlarge_ratio": 4},
        datasets__val=packed | {"name": "held"},
        train__ema_decay=0.5,
        train__total_iter=12,
    )
    stock(basicsr.train_pipeline, file)
    assert scores[-1] > scores[0] + 0.5
    assert_identical(
        dict(crwkv_sr.load("experiments/run/models/net_g_latest.pth").state_dict()), dict(weights()["params_ema"])
    )


def test_the_models_remedies_hold_under_stock_pipelines(stock):
    file = write_options(
        train__optim_g={"type": "AdamW", "lr": "2e-3"}, num_gpu=1, datasets__train__dataset_enlarge_ratio=8
    )
    assert "lr: 2e-3\n" in Path(file).read_text()
    stock(basicsr.train_pipeline, file)
    assert weights(iteration="best").keys() == {"params", "params_ema"}
    stock(basicsr.test_pipeline, write_options(TEST, val__save_img=True))
    assert Path("results/run/visualization/held/0000_run.png").exists()
    with pytest.raises(InputError, match="did you mean test_y_channel"):
        stock(basicsr.test_pipeline, write_options(TEST, val__metrics__psnr__test_y_chanel=True))
    with pytest.raises(InputError, match="a test needs weights"):
        stock(basicsr.test_pipeline, write_options(TEST, name="other", path__pretrain_network_g=None))


@pytest.fixture
def checkout():
    """A copy of the installed BasicSR, laid out as a fresh clone, which lacks version.py."""
    ours = shutil.ignore_patterns("crwkv_sr_link_*", "version.*")
    shutil.copytree(Path(basicsr.__file__).parent, "BasicSR/basicsr", ignore=ours)
    return Path("BasicSR").resolve()


def shrunk(recipe):
    """A shipped recipe with tiny data and a tiny network. Only values change."""
    scale = yaml.safe_load(recipe.read_text())["scale"]
    text = re.sub(r"dataroot_lq: datasets/[\w/.-]+", f"dataroot_lq: inputs{scale}", recipe.read_text())
    opt = yaml.safe_load(re.sub(r"datasets/[\w/.-]+", "gt", text))
    if "train" in opt:
        tiny = OMNI if opt["network_g"]["type"] == "OmniRWKVSR" else CRWKV | {"num_fmix_blocks": [0, 0, 0, 1]}
        opt["network_g"] |= {key: value for key, value in tiny.items() if key != "upscale"}
        opt["datasets"]["train"] |= {
            "gt_size": 32 if "network_d" in opt else 12 if scale == 3 else 8,
            "batch_size_per_gpu": 2,
            "num_worker_per_gpu": 0,
        }
        opt["train"] |= {"total_iter": 2, "compile": False, "cuda_graph": False}
        opt["train"] |= {"net_d_init_iters": 1} if "network_d" in opt else {}
        opt["path"]["pretrain_network_g"] = None
    else:
        name = f"x{opt['scale']}.pth"
        tiny = CRWKV if opt["scale"] == 1 else OMNI | {"upscale": opt["scale"]}
        torch.save(basicsr.build_network(tiny).state_dict(), name)
        opt["path"]["pretrain_network_g"], opt["val"]["save_img"] = name, True
    Path(recipe.name).write_text(yaml.safe_dump(opt, sort_keys=False))
    return recipe.parent.name, recipe.name, opt["name"]


def test_link_lets_unmodified_scripts_run_every_shipped_recipe(checkout):
    for scale in 1, 2, 4:
        Path(f"inputs{scale}").mkdir()
        for path in Path("gt").iterdir():
            Image.open(path).reduce(scale).save(Path(f"inputs{scale}", path.name))
    recipes = [shrunk(recipe) for recipe in sorted(REPOSITORY.glob("options/t*/*.yml"))]
    (checkout / "basicsr/archs/mine_arch.py").write_text("from crwkv_sr.archs import CRWKV\n")  # an early import
    assert main(["link", str(checkout)]) == main(["link", str(checkout / "basicsr")]) == 0
    code = f"""
import runpy, sys
from torchvision.models import vgg
import crwkv_sr.losses.vgg
crwkv_sr.losses.vgg.vgg16_weights = lambda: vgg.make_layers(vgg.cfgs["D"]).state_dict()  # and not the hub's
for kind, file, _ in {recipes!r}:
    sys.argv = [kind, "-opt", file]
    runpy.run_path(f"BasicSR/basicsr/{{kind}}.py", run_name="__main__")
assert sys.modules["basicsr"].__file__ == {str(checkout / "basicsr/__init__.py")!r}
"""
    python(code, checkout / "basicsr", REPOSITORY)  # as for `python basicsr/train.py`, with another BasicSR installed
    assert {kind for kind, _, _ in recipes} == {"train", "test"}
    for kind, _, name in recipes:
        pattern = f"experiments/{name}/models/net_g_latest.pth" if kind == "train" else f"results/{name}/**/0005_*.png"
        assert list(checkout.glob(pattern)), name


def test_a_link_is_harmless_without_the_plugin_and_leaves_no_trace(checkout, capsys):
    before = sorted(checkout.rglob("*.py"))
    assert main(["link", str(checkout)]) == 0
    code = """
import sys
sys.modules["crwkv_sr"] = None
import basicsr
print(*basicsr.models.MODEL_REGISTRY.keys())
"""
    models = python(code, checkout).split()
    assert "SRModel" in models and "RestorationModel" not in models
    assert main(["link", str(checkout), "--remove"]) == 0
    assert sorted(checkout.rglob("*.py")) == before

    assert "not a BasicSR" in refusal(main(["link", "gt"]), capsys)
    foreign = checkout / "basicsr/models/crwkv_sr_link_model.py"
    foreign.write_text("mine = 1\n")
    for flags in ([], ["--remove"]):
        assert "leaves it alone" in refusal(main(["link", str(checkout), *flags]), capsys)
    assert foreign.read_text() == "mine = 1\n"


@pytest.mark.parametrize("host", ["traiNNer", "neosr"])
def test_link_gives_the_relatives_both_networks_at_their_scale(host, monkeypatch):
    """traiNNer-redux passes `scale=` to every network. In neosr a network asks `net_opt` for it."""
    for part in ("archs", "utils"):
        Path("clone", host, part).mkdir(parents=True)
    Path("clone", host, "utils/registry.py").touch()
    networks, scale = registry.Registry("arch"), 3
    monkeypatch.setitem(sys.modules, f"{host}.utils.registry", SimpleNamespace(ARCH_REGISTRY=networks))
    monkeypatch.setitem(sys.modules, "neosr.archs.arch_util", SimpleNamespace(net_opt=lambda: (scale, True)))
    assert main(["link", "clone"]) == 0
    (file,) = Path("clone", host, "archs").glob("*_arch.py")
    runpy.run_path(str(file))

    def build(section):
        arguments = {key: value for key, value in section.items() if key not in ("type", "upscale")}
        return networks.get(section["type"])(**arguments, **({"scale": scale} if host == "traiNNer" else {}))

    assert build(OMNI).upscale == 3
    with pytest.raises(InputError, match="scale is 3, but this CRWKV works at x1"):
        build(CRWKV)
    scale = 1
    assert isinstance(build(CRWKV), crwkv_sr.archs.CRWKV)


def test_a_fork_with_no_registry_imports_the_networks_in_one_line():
    Path("fork/basicsr/models/archs").mkdir(parents=True)
    Path("fork/basicsr/__init__.py").touch()
    Path("fork/basicsr/models/archs/crwkv_arch.py").write_text("from crwkv_sr.archs import CRWKV, OmniRWKVSR\n")
    code = """
import sys
from basicsr.models.archs.crwkv_arch import CRWKV
from crwkv_sr.cli import main
sys.stderr = sys.stdout
print(CRWKV.__name__, main(["check", "-opt", "run.yml"]))
"""
    assert re.fullmatch(r".*needs BasicSR, but it cannot be used: .*\nCRWKV 2\n", python(code, "fork", REPOSITORY))
