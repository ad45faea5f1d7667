"""Whole networks and whole commands on the fused Triton kernels. Without a GPU they run in Triton's interpreter."""

import copy

import numpy as np
import pytest
import torch
from networks import SMALL_CRWKV, SMALL_OMNI, assert_all_close, operators_called, output_and_gradients, perturbed
from PIL import Image
from scans import DEVICES, needs_triton
from skimage import data

from crwkv_sr import ops
from crwkv_sr.archs import CRWKV, OmniRWKVSR
from crwkv_sr.cli import main

pytestmark = [needs_triton, pytest.mark.filterwarnings("error:slower code stands in")]
DEVICE = DEVICES[-1]
# The same widths throughout, since each new one takes a trial.
NETWORKS = {
    "CRWKV": (CRWKV, {**SMALL_CRWKV, "num_blocks": (1, 1, 0, 0), "num_fmix_blocks": (0, 1, 0, 0)}),
    "OmniRWKVSR": (OmniRWKVSR, SMALL_OMNI),
}
HALF_BLOCKS = {"CRWKV": {"crm", "fmix", "channel_mix", "join"}, "OmniRWKVSR": {"fold_many", "vrsm", "channel_mix"}}
each_network = pytest.mark.parametrize("name", NETWORKS)


@pytest.fixture(autouse=True)
def exact_convolutions(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


def on_triton(call):
    """The operators that it ran there."""
    with ops.using("triton"):
        return {name for name, backend in operators_called(call) if backend == "triton"}


@each_network
@pytest.mark.parametrize("way", ["eager", "compiled"])
def test_a_network_matches_its_equations(name, way):
    network = perturbed(*NETWORKS[name])
    image, graphs = torch.rand(1, 3, 5, 7), []
    with ops.plain():
        expected = output_and_gradients(copy.deepcopy(network).double(), image.double())

    def compiler(graph, inputs):
        graphs.append(graph.code)
        return torch._dynamo.lookup_backend("inductor" if DEVICE == "cuda" else "aot_eager")(graph, inputs)

    function = torch.compile(network, fullgraph=True, backend=compiler) if way == "compiled" else network
    with ops.using("triton"):
        found = output_and_gradients(function.to(DEVICE), image.to(DEVICE))
    assert_all_close(network, found, expected, 1e-3)
    if way == "compiled":
        (code,) = graphs
        assert all(f"crwkv_sr.{operator}." in code for operator in HALF_BLOCKS[name]) and "'triton'" in code


@each_network
def test_an_empty_batch_launches_nothing(name):
    network = perturbed(*NETWORKS[name]).to(DEVICE)
    with ops.using("triton"):
        assert network(torch.rand(0, 3, 4, 6, device=DEVICE)).shape == (0, 3, 4 * network.upscale, 6 * network.upscale)


@each_network
def test_training_on_a_photo_gives_the_cpus_weights(name, tmp_path, monkeypatch):
    pytest.importorskip("basicsr")
    from runs import weights, write_options

    monkeypatch.chdir(tmp_path)
    (tmp_path / "photos").mkdir()
    Image.fromarray(data.astronaut()[100:132, 200:232]).save("photos/face.png")
    options, scale = NETWORKS[name][1], 1 if name == "CRWKV" else 2
    patches = {"type": "RestorationDataset", "dataroot_gt": "photos", "gt_size": 8, "batch_size_per_gpu": 1}
    patches |= {"degradation": "camera" if name == "CRWKV" else "bicubic", "num_worker_per_gpu": 0}
    run = {
        "model_type": "RestorationModel",
        "scale": scale,
        "manual_seed": 0,
        "datasets": {"train": patches},
        "network_g": {"type": name, **options},
        "train": {"total_iter": 2, "optim_g": {"type": "SGD", "lr": 0.01}, "pixel_opt": {"type": "MSELoss"}},
        "logger": {"save_checkpoint_freq": 1},
    }

    def train(run_name, device):
        assert main(["train", "-opt", write_options(run, name=run_name, num_gpu=int(device == "cuda"))]) == 0

    def second_step(run_name):
        after, before = (weights(run_name, iteration)["params"] for iteration in (2, 1))
        return torch.cat([(after[key].double() - before[key]).flatten() for key in after])

    train("cpu", "cpu")
    assert on_triton(lambda: train("triton", DEVICE)) >= HALF_BLOCKS[name]
    assert ops.reference.relative_error(second_step("triton"), second_step("cpu")) < 1e-3


def test_enlarging_a_photo_gives_the_cpus_pixels(tmp_path):
    torch.save({"params": perturbed(*NETWORKS["OmniRWKVSR"]).state_dict()}, model := tmp_path / "model.pth")
    Image.fromarray(data.astronaut()[100:108, 200:210]).save(photo := tmp_path / "eye.png")

    def restore(name, device):
        flags = "--model", str(model), "--device", device, "--precision", "float32"
        assert main(["restore", str(photo), "-o", str(tmp_path / name), *flags]) == 0

    restore("cpu.png", "cpu")
    assert on_triton(lambda: restore("triton.png", DEVICE)) >= HALF_BLOCKS["OmniRWKVSR"]
    found, expected = (np.array(Image.open(tmp_path / name), int) for name in ("triton.png", "cpu.png"))
    assert expected.shape == (16, 20, 3) and expected.std() > 10
    assert abs(found - expected).max() <= 1
