"""On a GPU, all blocks' weights are prepared at once: in few launches, and never stale."""

import copy
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from networks import assert_all_close, output_and_gradients, perturbed
from scans import DEVICES, needs_triton

from crwkv_sr import ops
from crwkv_sr.archs import OmniRWKVSR
from crwkv_sr.layers import operands
from crwkv_sr.ops.reference import relative_error

pytestmark = [needs_triton, pytest.mark.filterwarnings("error:slower code stands in")]
DEVICE = DEVICES[-1]
TWO_BLOCKS = {"upscale": 1, "embed_dim": 16, "depths": (2,), "hidden_ratio": 1, "residual_scale": 1.0}


@pytest.fixture(autouse=True)
def on_triton(monkeypatch):
    """With no trials, which other tests take."""
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    monkeypatch.setattr(ops.operator, "_verdict", lambda name, *_: name not in ("conv", "enlarge", "fold"))
    with ops.using("triton"):
        yield


@pytest.fixture
def network():
    return perturbed(OmniRWKVSR, TWO_BLOCKS).to(DEVICE)


@pytest.fixture
def image():
    return torch.rand(1, 3, 2, 3, device=DEVICE)


@pytest.fixture
def gathered(monkeypatch):
    """The number of half-blocks in each preparation."""
    counts = []

    def gather(halves, dtype):
        counts.append(len(halves))
        operands.gather(halves, dtype)

    monkeypatch.setattr("crwkv_sr.layers.prepared.gather", gather)
    return counts


def as_written(network, image):
    with ops.plain():
        return network(image)


@torch.no_grad()
def test_weights_that_change_behind_a_modules_back_are_read_afresh(network, image, gathered):
    before = network(image)
    for parameter in network.parameters():
        parameter.data.mul_(1.1)  # as BasicSR's average does, with no change of version or address
    after = network(image)
    assert relative_error(after, as_written(network, image)) < 1e-5 < relative_error(after, before)
    assert gathered == [4, 4] and operands.READY.get() is None


@torch.no_grad()
def test_a_hook_may_change_a_later_block_on_the_way(network, image, gathered):
    first, second = network.groups[0]
    expected = copy.deepcopy(network)
    expected.groups[0][1].spatial.key.weight.mul_(2)

    def double(*_):
        second.spatial.key.weight.data.mul_(2)

    first.register_forward_hook(double)
    assert relative_error(network(image), as_written(expected, image)) < 1e-5
    assert gathered == [2, 2]


def test_checkpointed_blocks_prepare_for_themselves_both_times(image, gathered):
    network = perturbed(OmniRWKVSR, {**TWO_BLOCKS, "depths": (1,), "gradient_checkpointing": True}).to(DEVICE)
    found = output_and_gradients(network, image)
    with ops.plain():
        assert_all_close(network, found, output_and_gradients(network.double(), image.double()), 1e-3)
    assert gathered == [2, 2]


def test_each_weight_gets_its_own_gradient_and_not_a_rounded_one(network, image, gathered):
    frozen = network.groups[0][0].spatial.key.weight.requires_grad_(False)
    exact = copy.deepcopy(network).double()
    with torch.autocast(DEVICE, torch.float16):
        network(image).square().sum().backward()
    as_written(exact, image.double()).square().sum().backward()
    assert gathered == [4] and frozen.grad is None
    for found, expected in zip(network.groups.parameters(), exact.groups.parameters(), strict=True):
        if found is not frozen:
            assert relative_error(found.grad, expected.grad) < 5e-2
            assert found.grad.is_contiguous() and not torch.equal(found.grad, found.grad.half().float())


def test_an_error_leaves_nothing_prepared(network, image):
    with pytest.raises(ValueError, match="takes images of shape"):
        network(image[:, :2])
    assert operands.READY.get() is None


def test_the_launches_of_whole_networks():
    most = {"denoise": 160, "photo-x2": 105, "OmniRWKVSR-step": 850, "CRWKV-step": 1150}
    program = [sys.executable, Path(__file__).parents[1] / "benchmarks" / "launches.py", "--count", *most]
    output = subprocess.check_output(program, env=os.environ | {"TRITON_INTERPRET": "0"}, text=True)
    lines = re.findall(r"(\S+): (\d+) launches of Triton's and (\d+)", output)
    counts = {name: int(ours) + int(torchs) for name, ours, torchs in lines}
    assert all(counts[name] <= most[name] for name in most), counts
