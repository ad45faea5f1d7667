"""Training steps on a real GPU, replayed as CUDA graphs."""

import pytest
import torch

pytest.importorskip("basicsr")

from runs import CRITIC, CRWKV, GAN, OMNI, batch, build_model

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
    pytest.mark.usefixtures("workspace", "small_vgg"),
]


@pytest.mark.parametrize("amp", [False, "bfloat16", "float16"])
@pytest.mark.parametrize(
    "changes",
    [
        {"network_g": OMNI, "train__optim_g__type": "Muon"},
        {"network_g": CRWKV, "scale": 1, "train__optim_g__type": "AdamW"},
        {"network_g": OMNI} | CRITIC,
        {"network_g": OMNI} | GAN | {"model_type": "RestorationModel"},
    ],
)
def test_replayed_steps_give_the_weights_of_ordinary_ones(changes, amp):
    def moved(cuda_graph):
        model = build_model(num_gpu=1, train__amp=amp, train__cuda_graph=cuda_graph, train__warmup_iter=12, **changes)
        start = torch.nn.utils.parameters_to_vector(model.net_g_ema.parameters())
        for iteration, side in enumerate((32, 256) * 6, 1):  # the larger has its tiles tuned
            torch.manual_seed(iteration)
            data = batch(2, side, iteration)
            model.update_learning_rate(iteration)
            model.feed_data(data if model.opt["scale"] == 2 else data | {"lq": data["gt"] / 2})
            model.optimize_parameters(iteration)
        return model, torch.nn.utils.parameters_to_vector(model.net_g_ema.parameters()) - start

    (model, replayed), (_, ordinary) = moved(True), moved(False)
    assert [len(stage.recordings) for stage in (model.forward_backward, model.clip, model.update)] == [2, 1, 1]
    assert (replayed - ordinary).norm() < 0.1 * ordinary.norm()  # an optimiser magnifies rounding in small gradients
