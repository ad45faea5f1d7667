"""What makes a step safe to record, shown without a GPU: a tape of operators stands in for a CUDA graph."""

import warnings

import numpy as np
import pytest
import torch
from runs import CRITIC, GAN, OMNI, assert_identical, batch, build_model
from tapes import use_tapes
from torch.utils._pytree import tree_map

from crwkv_sr import ops
from crwkv_sr.errors import InputError
from crwkv_sr.models.graphs import Replayed

MUON = {"type": "Muon", "lr": 0.01, "weight_decay": 0.1}
CHANGING = {"train__warmup_iter": 5, "train__mixup": 1.2, "train__grad_clip": 0.01, "train__cuda_graph": True}

pytestmark = pytest.mark.usefixtures("workspace")


@pytest.fixture(autouse=True)
def tapes(monkeypatch):
    use_tapes(monkeypatch.setattr)


def trained(steps, replayed, sizes=(2,), **changes):
    model, logs = build_model(**CHANGING | changes), []
    if replayed:
        model._replay_stages()
    np.random.seed(0)
    for iteration in range(1, steps + 1):
        model.update_learning_rate(iteration)
        model.feed_data(batch(sizes[iteration % len(sizes)], side=24, seed=iteration))
        with ops.plain():  # the CPU's own kernels are no operators, and would leave no trace on the tape
            model.optimize_parameters(iteration)
        logs.append(model.log_dict)
    return model, logs


def everything(model):
    nets = [net.state_dict() for net in (model.net_g, model.net_g_ema, model.net_d) if net is not None]
    moments = [optimizer.state_dict()["state"] for optimizer in model.optimizers]
    return tree_map(torch.clone, [nets, moments])


@pytest.mark.parametrize(
    "changes",
    [
        {"train__amp": "float16", "train__fft_opt": {"type": "FFTLoss"}, "train__accumulate": 2},
        {"train__amp": "bfloat16", "train__optim_g": MUON, "train__pixel_opt": {"type": "PSNRLoss"}},
        {"train__optim_g": {"type": "AdamW", "lr": 0.01}, "train__pixel_opt": {"type": "MSELoss"}},
        {"train__optim_g": {"type": "RMSprop", "lr": 0.01}, "train__pixel_opt": {"type": "CharbonnierLoss"}},
        {"train__optim_g": MUON, "network_g": OMNI},
        {"train__pixel_opt": {"type": "LineLoss"}},
    ],
)
def test_replaying_gives_the_weights_and_the_log_of_ordinary_steps(changes):
    steps, sizes = (6, (1,)) if "network_g" in changes else (11, (2, 3))
    (model, log), (ordinary, expected) = (trained(steps, replayed, sizes, **changes) for replayed in (True, False))
    assert (len(model.forward_backward.recordings), len(model.clip.recordings)) == (len(sizes), 1)
    assert "RMSprop" in str(changes) or len(model.update.recordings) == 1
    assert_identical(everything(model), everything(ordinary))
    assert log == expected


@pytest.mark.usefixtures("small_vgg")
@pytest.mark.parametrize("critic", [CRITIC, GAN | {"model_type": "RestorationModel"}], ids=["ours", "BasicSR's"])
def test_a_step_with_a_critic_replays_too(critic):
    changes = critic | {"train__optim_g": MUON, "train__net_d_iters": 2}
    (model, log), (ordinary, expected) = (trained(12, replayed, **changes) for replayed in (True, False))
    assert [len(stage.recordings) for stage in (model.forward_backward, model.clip, model.update)] == [2, 2, 2]
    assert_identical(everything(model), everything(ordinary))
    assert log == expected


@pytest.mark.parametrize("replayed", [False, True])
@pytest.mark.parametrize("optimizer", ["Muon", "Adam", "AdamW", "SGD"])
def test_a_loss_that_is_not_finite_spoils_no_weight_moment_or_average(optimizer, replayed):
    model, _ = trained(5, replayed, train__optim_g=MUON | {"type": optimizer})
    before, data = everything(model), batch(2, side=24)
    data["lq"][0, 0, 0, 0] = torch.nan
    model.feed_data(data)
    with pytest.raises(InputError, match=r"l_pix is nan at iteration 6.*the batch itself"):
        model.optimize_parameters(6)
    assert_identical(everything(model), before)


@pytest.mark.usefixtures("small_vgg")
def test_by_default_only_code_that_we_know_is_replayed():
    class Mine(torch.nn.Identity):
        pass

    ours, critic = build_model(network_g=OMNI, model_type="SRModel"), build_model(network_g=OMNI, **CRITIC)
    assert ours._wants_graphs() and critic._wants_graphs()
    assert not build_model()._wants_graphs() and build_model(train__cuda_graph=True)._wants_graphs()
    assert not build_model(network_g=OMNI, train__cuda_graph=False)._wants_graphs()
    ours.net_g.added, critic.objective.criteria["l_mine"] = Mine(), Mine()
    assert not ours._wants_graphs() and not critic._wants_graphs()


def test_a_stage_that_waits_for_the_gpu_runs_once_a_call_and_is_never_recorded(monkeypatch):
    def waiting():
        calls.append(modes[-1])
        if modes[-1] == "warn":
            warnings.warn("called a synchronizing CUDA operation", stacklevel=1)
        return len(calls)

    modes, calls, stage = [0], [], Replayed(waiting)
    monkeypatch.setattr(torch.cuda, "set_sync_debug_mode", modes.append)
    assert [stage() for _ in range(5)] == [1, 2, 3, 4, 5]
    assert (calls, stage.recordings) == ([0, 0, "warn", 0, 0], {})
