"""`crwkv-sr train` and `check`, in this process."""

import logging
import re
import shutil
from pathlib import Path
from unittest import mock

import pytest
import torch
from basicsr.archs import build_network
from basicsr.data.paired_image_dataset import PairedImageDataset
from basicsr.data.realesrgan_dataset import RealESRGANDataset
from basicsr.utils import get_root_logger
from basicsr.utils.registry import DATASET_REGISTRY
from runs import (
    GAN,
    OMNI,
    PAIRS,
    PLAIN_NET,
    PSNR,
    TRAIN,
    assert_identical,
    photo,
    refusal,
    score,
    state,
    train,
    weights,
    write_options,
    write_pairs,
)
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from crwkv_sr.cli import main
from crwkv_sr.errors import InputError
from crwkv_sr.models import RestorationModel
from crwkv_sr.training import loop
from crwkv_sr.training.loader import Batches
from crwkv_sr.training.options import read_options

pytestmark = pytest.mark.usefixtures("workspace")


def files(folder):
    return sorted(path.name for path in Path(folder).iterdir())


def log(name="run"):
    return "".join(path.read_text() for path in sorted(Path("experiments", name).glob("*.log")))


@pytest.mark.parametrize("batch_size", [4, 8])
def test_exactly_total_iter_steps_are_run(batch_size, capsys):
    changes = {"train__total_iter": 20, "val__val_freq": 8, "logger__save_checkpoint_freq": 16}
    assert train(datasets__train__batch_size_per_gpu=batch_size, **changes) == 0
    assert state(iteration=20)["optimizers"][0]["state"][0]["step"] == 20
    assert files("experiments/run/models") == [f"net_g_{tag}.pth" for tag in (16, 20, "best", "latest")]
    assert re.findall(r"Validation on held at (\d+)", log()) == ["8", "16", "20"]
    shown = capsys.readouterr()
    assert f"Output: {Path('experiments/run').resolve()}" in shown.out
    assert "iter 20:" in shown.out and shown.err == ""  # a log that is no terminal gets no bar


def test_a_terminal_gets_a_bar(capsys, monkeypatch):
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    assert train(train__total_iter=20) == 0
    assert "20/20" in capsys.readouterr().err


def test_each_epoch_holds_every_image_once_and_processes_share_one_stream():
    alone = list(Batches(6, 4, [16, 32], 0, range(1, 31)))
    images, seeds, _ = zip(*(draw for draws in alone for draw in draws), strict=True)
    assert all(sorted(images[start : start + 6]) == list(range(6)) for start in range(0, 120, 6))
    assert len(set(seeds)) == 120
    assert {tuple({size for *_, size in draws}) for draws in alone} == {(16,), (32,)}
    first, second = (Batches(6, 2, [16, 32], 0, range(11, 31), rank, 2) for rank in (0, 1))
    assert [a + b for a, b in zip(first, second, strict=True)] == alone[10:]


@pytest.mark.parametrize("kind", ["RestorationDataset", "Foreign"])
def test_patches_are_fresh_and_the_same_with_any_workers(kind, monkeypatch):
    monkeypatch.setitem(DATASET_REGISTRY._obj_map, "Foreign", type("Foreign", (PairedImageDataset,), {}))
    seen, feed = [], RestorationModel.feed_data
    monkeypatch.setattr(RestorationModel, "feed_data", lambda model, data: (seen.extend(data["gt"]), feed(model, data)))
    for workers in (0, 2):
        changes = {"datasets__train__type": kind, "datasets__train__num_worker_per_gpu": workers}
        assert train(train__total_iter=30, val__val_freq=30, **changes) == 0
    assert_identical(seen[:120], seen[120:])
    assert len({patch.numpy().tobytes() for patch in seen[:120]}) > 112  # of 6 x 81 x 8 that can be drawn


def test_the_best_checkpoint_is_that_of_the_best_score():
    assert (
        train(
            val__metrics__psnr__better="lower", train__optim_g__lr=0.01, val__val_freq=2, logger__save_checkpoint_freq=2
        )
        == 0
    )
    scores = {int(i): float(score) for i, score in re.findall(r"held at (\d+): psnr ([\d.]+)", log())}
    worst = min(scores, key=scores.get)
    assert worst != 8
    assert state()["best"]["held"]["psnr"]["iter"] == worst
    assert_identical(weights(iteration="best"), weights(iteration=worst))


def test_a_run_of_the_same_name_is_archived_not_overwritten():
    for seed in (1, 2, 3):
        assert train(manual_seed=seed, train__total_iter=1) == 0
    runs = [path.name for path in Path("experiments").glob("run*")]
    assert sorted(state(name, 1)["seed"] for name in runs) == [1, 2, 3]


def test_a_diverged_run_stops_and_saves_nothing_of_it(capsys):
    code = train(train__optim_g={"type": "SGD", "lr": 1e20}, logger__save_checkpoint_freq=1)
    assert re.match(r"l_pix is (nan|inf) at iteration 2.*lower train:optim_g:lr", refusal(code, capsys))
    assert files("experiments/run/models") == ["net_g_1.pth"]


def test_lost_data_costs_no_training(monkeypatch, capsys):
    with monkeypatch.context() as patch:
        patch.setattr(RestorationModel, "validation", lambda *_: shutil.rmtree("gt"))
        code = train(val__val_freq=3, datasets__train__cache_mb=0)
    assert re.match(r"datasets:train, at iteration 4: gt/\d+.png", refusal(code, capsys))
    assert files("experiments/run/training_states") == ["3.state"]


def test_a_failed_validation_saves_first(monkeypatch, capsys):
    def fail(*_):
        raise InputError("too large")

    monkeypatch.setattr(RestorationModel, "validation", fail)
    assert "too large" in refusal(train(val__val_freq=3), capsys)
    assert files("experiments/run/training_states") == ["3.state"]


@pytest.mark.parametrize(("method", "remedy"), [("optimize_parameters", "train:accumulate"), ("restore", "val:tile")])
def test_a_full_gpu_is_told_with_its_remedy(method, remedy, monkeypatch, capsys):
    def fail(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr("crwkv_sr.training.preflight._try_out", lambda *_: None)  # its corner of an image would fit
    monkeypatch.setattr(RestorationModel, method, fail)
    assert remedy in refusal(train(train__total_iter=1), capsys)


@pytest.mark.parametrize("allocate", [lambda: torch.empty(2**58), lambda: bytes(2**60)])
@pytest.mark.parametrize("method", ["feed_data", "forward_backward"])
def test_a_full_host_costs_no_training(method, allocate, monkeypatch, capsys):
    assert train(name="unbroken") == 0
    works, calls = getattr(RestorationModel, method), iter(range(99))
    monkeypatch.setattr(RestorationModel, method, lambda *given: allocate() if next(calls) == 3 else works(*given))
    assert "out of memory after iteration 3" in refusal(train(), capsys)
    assert files("experiments/run/training_states") == ["3.state"]
    assert train("--auto_resume") == 0
    assert_identical(weights(), weights("unbroken"))


def test_training_from_python_leaves_the_allocator_and_cudnn_as_they_were(monkeypatch):
    monkeypatch.setattr("crwkv_sr.memory._GLIBC", glibc := mock.Mock())
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", False)
    loop.train(read_options(write_options(train__total_iter=1), is_train=True))
    assert (glibc.mallopt.called, torch.backends.cudnn.benchmark) == (False, False)


def test_the_log_is_whole_though_basicsrs_logger_was_used_before():
    build_network(PLAIN_NET)
    before = list(get_root_logger().handlers)
    assert train() == 0
    assert all(part in log() for part in ("Network: MSRResNet", "total_iter: 8", "iter 8: l_pix", "Finished"))
    assert logging.getLogger("basicsr").handlers == before


def test_tensorboard_reads_the_losses_and_scores():
    assert train(name="no_debug_here", logger__use_tb_logger=True) == 0
    events = EventAccumulator("tb_logger/no_debug_here").Reload()
    assert [event.step for event in events.Scalars("losses/l_pix")] == [2, 4, 6, 8]
    best = max(event.value for event in events.Scalars("metrics/held/psnr"))
    assert best == pytest.approx(state("no_debug_here")["best"]["held"]["psnr"]["val"])


def test_a_stock_file_runs_without_a_gpu(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    assert train(model_type="SRModel", num_gpu=1, datasets__train__prefetch_mode="cuda") == 0
    assert "there is no GPU" in capsys.readouterr().err
    assert train(name="ours", num_gpu="auto") == 0
    assert_identical(weights(), weights("ours"))


def test_a_real_esrgan_model_runs_on_the_cpu():
    plain = {"model_type": "RealESRNetModel", "high_order_degradation": False}
    size = {"datasets__train__gt_size": 32, "train__total_iter": 2, "val__val_freq": 2}
    assert train(**plain, **size) == train(name="ours", **size) == 0  # without its degradations, it is SRModel
    torch.testing.assert_close(weights()["params"], weights("ours")["params"])


@pytest.mark.parametrize(
    ("kind", "batch_size"), [("RealESRNetModel", 1), ("RealESRNetModel", 3), ("RealESRGANModel", 2)]
)
def test_real_esrgans_degradations_run_at_any_batch_size(kind, batch_size, monkeypatch):
    def twice(**settings):
        return settings | {f"{key}2": value for key, value in settings.items()}

    noise = twice(resize_prob=[0.2, 0.7, 0.1], resize_range=[0.9, 1.2], gaussian_noise_prob=0.5, noise_range=[1, 25])
    noise |= twice(poisson_scale_range=[0.05, 2.5], gray_noise_prob=0.4, jpeg_range=[30, 95])
    blur = twice(blur_kernel_size=21, kernel_list=["iso"], kernel_prob=[1], sinc_prob=0.1, blur_sigma=[0.2, 2])
    blur |= twice(betag_range=[0.5, 4], betap_range=[1, 2]) | {"final_sinc_prob": 0.8, "meta_info": "list.txt"}
    Path("list.txt").write_text("0000.png\n0001.png\n")
    whole = RealESRGANDataset.__getitem__  # its 400 pixels are slow to blur
    monkeypatch.setattr(RealESRGANDataset, "__getitem__", lambda *at: (x := whole(*at)) | {"gt": x["gt"][:, :64, :64]})
    data = TRAIN["datasets"]["train"] | blur | {"type": "RealESRGANDataset", "batch_size_per_gpu": batch_size}
    usm = dict.fromkeys(("gt_usm", "l1_gt_usm", "percep_gt_usm", "gan_gt_usm"), True)
    changes = (GAN if "GAN" in kind else {}) | noise | usm | {"model_type": kind, "second_blur_prob": 0.8}
    assert train(datasets__train=data, gt_size=32, queue_size=4, train__total_iter=6, **changes) == 0
    assert state(iteration=6)["optimizers"][0]["state"][0]["step"] == 6


def test_mean_and_std_are_never_silently_left_out(capsys):
    normal = {"mean": [0.5] * 3, "std": [0.5, 0.5, 0.25]}
    changes = {f"datasets__train__{key}": value for key, value in normal.items()} | {"train__total_iter": 1}
    assert "datasets:val must have mean [0.5] and std [0.5, 0.5, 0.25]" in refusal(train(**changes), capsys)
    assert train(network_g=OMNI, datasets__val=PAIRS | normal, **changes) == 0
    assert train("--auto_resume", network_g=None, datasets__val=PAIRS | normal, **changes) == 0
    checkpoint = "experiments/run/models/net_g_latest.pth"
    assert "datasets:test must have mean" in refusal(score(network_g=None, datasets__test__mean=0.1), capsys)
    assert "datasets:train must have mean" in refusal(
        train(network_g=None, path__pretrain_network_g=checkpoint), capsys
    )
    assert score(network_g=None, datasets__test=PAIRS | normal) == 0


@pytest.mark.parametrize("command", ["check", "train"])
@pytest.mark.parametrize(("size", "metric"), [(4, PSNR), (12, {"type": "calculate_ssim", "crop_border": 2})])
def test_an_image_too_small_for_a_metric_is_named_at_the_start(command, size, metric, capsys):
    write_pairs(Path(), ["tiny.png"], size)
    file = write_options(val__metrics={"m": metric}, datasets__train__skip_small=True)
    assert "val:metrics:m on held, tiny.png" in refusal(main([command, "-opt", file]), capsys)
    assert not Path("experiments").exists()


def test_check_finds_what_only_a_validation_shows(monkeypatch, capsys):
    write_pairs(Path(), ["odd.png"], 34)
    even_sides_only = {"type": "RRDBNet", "num_in_ch": 3, "num_out_ch": 3, "scale": 2, "num_feat": 2, "num_block": 1}
    assert "held, odd.png" in refusal(main(["check", "-opt", write_options(network_g=even_sides_only)]), capsys)
    monkeypatch.setitem(DATASET_REGISTRY._obj_map, "Foreign", type("Foreign", (PairedImageDataset,), {}))
    shutil.copytree("gt", "broken")
    Path("broken/0003.png").write_bytes(b"half")
    file = write_options(datasets__val__type="Foreign", datasets__val__dataroot_gt="broken")
    assert re.match(r"held, image \d", refusal(main(["check", "-opt", file]), capsys))


def test_check_writes_nothing(capsys):
    Path("gt/Thumbs.db").write_bytes(b"stray")
    assert main(["check", "-opt", write_options()]) == 0
    assert "ready to train" in capsys.readouterr().out
    assert files(".") == ["gt", "lq", "run.yml"]


@pytest.mark.parametrize("command", ["check", "train"])
@pytest.mark.parametrize(
    ("damage", "changes", "named"),
    [
        (lambda: shutil.rmtree("lq"), {}, ["datasets:train", "dataroot_lq"]),
        (lambda: Path("lq/0002.png").unlink(), {}, ["datasets:train", "0002"]),
        (lambda: Path("gt/0003.png").write_bytes(Path("gt/0003.png").read_bytes()[:200]), {}, ["gt/0003.png"]),
        (lambda: photo(0, 8).save("lq/0004.png"), {}, ["0004.png", "scale"]),
        (None, {"datasets__train__gt_size": 64}, ["0000.png", "gt_size"]),
        (None, {"network_g__upscale": 4}, ["datasets:train", "scale"]),
        (None, {"network_g__num_in_ch": 1}, ["datasets:train", "cannot take its images"]),
        (None, {"datasets__val__dataroot_gt": None}, ["datasets:val:dataroot_gt", "val:metrics:psnr"]),
        (None, {"path__pretrain_network_g": "absent.pth"}, ["absent.pth"]),
        (None, {"train__pixel_opt": None}, ["train:pixel_opt"]),
        (None, {"train__pixel_opt__reduction": "avg"}, ["train:pixel_opt", "avg"]),
    ],
)
def test_what_would_stop_a_run_is_named_before_it_starts(command, damage, changes, named, capsys):
    if damage:
        damage()
    message = refusal(main([command, "-opt", write_options(**changes)]), capsys)
    assert all(part in message for part in named), message
    assert not Path("experiments").exists()
