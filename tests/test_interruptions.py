"""Runs in processes of their own: signals, kills, a full disk, and torchrun."""

import contextlib
import multiprocessing
import os
import resource
import shutil
import signal
import socket
import sys
import time
from datetime import timedelta
from pathlib import Path
from unittest import mock

import pytest
import torch
from basicsr.models.sr_model import SRModel
from runs import GAN, OMNI, assert_identical, refusal, state, train, weights, write_options, write_pairs
from tapes import use_tapes

from crwkv_sr.cli import main
from crwkv_sr.models import RestorationModel
from crwkv_sr.training.processes import joined

RUN = {"datasets__train__num_worker_per_gpu": 2, "train__total_iter": 12, "train__mixup": 1.2}
LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
CONTEXT = multiprocessing.get_context("forkserver")  # spares each process the imports
CONTEXT.set_forkserver_preload(["crwkv_sr.training.loop", "pytest", "torch._dynamo", "torch.utils.tensorboard"])

pytestmark = pytest.mark.usefixtures("workspace")


def _child(folder, mishap):
    os.chdir(folder)
    os.setpgid(0, 0)  # a group of its own, with its workers, like a job in a terminal
    multiprocessing.set_start_method("fork", force=True)
    torch.set_num_threads(1)
    if mishap:
        mishap[0](*mishap[1:])
    sys.exit(main(["train", "-opt", "run.yml", "--auto_resume"]))


def start(*mishap):
    """Train in a new process, which first calls mishap[0](*mishap[1:])."""
    process = CONTEXT.Process(target=_child, args=(Path.cwd(), mishap))
    process.start()
    return process


def finish(process):
    process.join(600)
    process.kill()
    return process.exitcode


def signal_at(iteration, number):
    step = RestorationModel.optimize_parameters

    def signalling(model, current):
        if current == iteration:
            os.killpg(0, number)
        step(model, current)

    RestorationModel.optimize_parameters = signalling


def kill_in_save(count):
    """Die with the count-th file half written."""
    saves = iter(range(1, 100))

    def fsync(descriptor):
        if next(saves) == count:
            os.ftruncate(descriptor, 100)
            os.killpg(0, signal.SIGKILL)

    os.fsync = fsync


def fill_disk_at(iteration, room):
    step = RestorationModel.optimize_parameters

    def filling(model, current):
        if current == iteration:
            resource.setrlimit(resource.RLIMIT_FSIZE, (room, room))
        step(model, current)

    RestorationModel.optimize_parameters = filling


def close_pipes_at(iteration):
    """As when the `head` or `tee` that reads both streams has ended."""
    step = RestorationModel.optimize_parameters
    reader, writer = os.pipe()
    for descriptor in (1, 2):
        os.dup2(writer, descriptor)

    def closing(model, current):
        if current == iteration:
            os.close(reader)
        step(model, current)

    RestorationModel.optimize_parameters = closing


def kill_worker_at(iteration):
    step = RestorationModel.optimize_parameters

    def killing(model, current):
        if current == iteration:
            worker = multiprocessing.active_children()[0]
            worker.kill()
            worker.join()
        step(model, current)

    RestorationModel.optimize_parameters = killing
    torch.utils.data._utils.MP_STATUS_CHECK_INTERVAL = 0.2


def wait_for_go():
    step = RestorationModel.optimize_parameters

    def waiting(model, current):
        Path("started").touch()
        while not Path("go").exists():
            time.sleep(0.05)
        step(model, current)

    RestorationModel.optimize_parameters = waiting


def saved():
    return sorted(int(path.stem) for path in Path("experiments/run/training_states").glob("*.state"))


@pytest.fixture(scope="module")
def unbroken_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    write_pairs(folder)
    with contextlib.chdir(folder):
        write_options(name="unbroken", **RUN)
        assert finish(start()) == 0
    return folder / "experiments"


@pytest.fixture
def unbroken(unbroken_run, workspace):
    shutil.copytree(unbroken_run, "experiments")
    write_options(**RUN)
    return weights("unbroken")


def test_signals_save_and_stop(unbroken):
    assert finish(start(signal_at, 3, signal.SIGINT)) == 130
    assert finish(start(signal_at, 6, signal.SIGTERM)) == 143
    assert finish(start(signal_at, 7, signal.SIGHUP)) == 129
    assert saved() == [3, 4, 6, 7]
    assert finish(start()) == 0
    assert_identical(weights(), unbroken)


def test_closed_pipes_and_a_killed_worker_cost_no_steps(unbroken):
    write_options(**RUN, logger__save_checkpoint_freq=100)
    assert finish(start(kill_worker_at, 2)) == 2
    assert saved()[0] >= 2
    write_options(**RUN | {"datasets__train__num_worker_per_gpu": 0})
    assert finish(start(close_pipes_at, saved()[0] + 1)) == 0
    assert_identical(weights(), unbroken)


def test_kills_in_steps_and_in_saves_lose_nothing(unbroken):
    for mishap, survivors in [
        ((kill_in_save, 1), []),
        ((signal_at, 6, signal.SIGKILL), [4]),
        ((kill_in_save, 2), [4]),
        ((kill_in_save, 3), [4]),
    ]:
        assert finish(start(*mishap)) == -signal.SIGKILL
        assert saved()[:1] == survivors
    assert finish(start()) == 0
    assert_identical(weights(), unbroken)
    assert_identical(weights(iteration="best"), weights("unbroken", "best"))
    assert not list(Path("experiments/run").rglob("*.part"))


def test_a_full_disk_is_an_error_that_loses_nothing(unbroken):
    write_options(logger__use_tb_logger=True, **RUN)
    assert finish(start(fill_disk_at, 5, 0)) == 1
    assert finish(start(fill_disk_at, 8, 20_000)) == 1  # room for a checkpoint but not for a state
    assert saved() == [4]
    assert finish(start()) == 0
    assert_identical(weights(), unbroken)


def test_a_second_run_cannot_take_a_running_ones_folder(capsys):
    write_options()
    first = start(wait_for_go)
    while first.is_alive() and not Path("started").exists():
        time.sleep(0.05)
    code = train()
    Path("go").touch()
    assert finish(first) == 0
    assert "still going" in refusal(code, capsys)
    assert saved() == [4, 8]


def _rank(folder, rank, port, name, stop_at):
    os.chdir(folder)
    torch.set_num_threads(1)
    os.environ.update(RANK=str(rank), WORLD_SIZE="2", MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    os.environ["GLOO_SOCKET_IFNAME"] = LOOPBACK
    step = RestorationModel.optimize_parameters

    def watched(model, iteration):
        replayed = model.opt["train"]["cuda_graph"] is True
        if replayed and iteration == model.resumed_at + 1:
            use_tapes()
            model._replay_stages()
        with mock.patch("torch.distributed.all_reduce", wraps=torch.distributed.all_reduce) as reduce:
            step(model, iteration)
        assert reduce.call_count == len(model.optimizers) + 1  # a flat gradient for each, and the figures
        if replayed and iteration > model.resumed_at + 3:
            assert model.forward_backward.recordings and model.clip.recordings and model.update.recordings
        torch.save(model.net_g.state_dict(), f"rank_{rank}.pth")
        if (rank, iteration) == (1, stop_at):
            os.kill(os.getpid(), signal.SIGTERM)

    RestorationModel.optimize_parameters = watched
    sys.exit(
        main(["train", "-opt", "run.yml", "--auto_resume", "--local-rank", str(rank), "--force_yml", f"name={name}"])
    )


def _torchrun(folder, *arguments):
    """`torchrun -m crwkv_sr.train`, but forking its processes, which then have the imports behind them."""
    from torch.distributed import run

    os.chdir(folder)
    torch.set_num_threads(1)
    os.environ["GLOO_SOCKET_IFNAME"] = LOOPBACK
    Path("module.py").write_text("import runpy; runpy.run_module('crwkv_sr.train', run_name='__main__')")
    address = ["--master_addr=127.0.0.1", f"--master_port={free_port()}"]
    run.main([*address, "--nproc_per_node=2", "--start_method=fork", "--run_path", "module.py", *arguments])


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def two_ranks(name, stop_at=None):
    port = free_port()
    processes = [CONTEXT.Process(target=_rank, args=(Path.cwd(), rank, port, name, stop_at)) for rank in (0, 1)]
    for process in processes:
        process.start()
    return [finish(process) for process in processes]


def test_two_processes_train_as_one_stop_together_and_resume():
    changes = {"network_g": OMNI, "train__accumulate": 2, "train__optim_g": {"type": "SGD", "lr": 0.1, "momentum": 0.9}}
    assert train(name="alone", **changes) == 0
    write_options(datasets__train__batch_size_per_gpu=2, **changes)
    launcher = CONTEXT.Process(target=_torchrun, args=(Path.cwd(), "-opt", "run.yml", "--force_yml", "name=pair"))
    launcher.start()
    assert finish(launcher) == 0
    assert [path.name for path in Path("experiments").glob("pair*")] == ["pair"]
    torch.testing.assert_close(weights("pair"), weights("alone"), rtol=1e-3, atol=1e-5)
    alone, pair = (state(name)["best"]["held"]["psnr"]["val"] for name in ("alone", "pair"))
    assert pair == pytest.approx(alone, abs=0.01)

    assert two_ranks("run", stop_at=5) == [143, 143]
    assert saved() == [4, 5]
    assert two_ranks("run") == [0, 0]
    assert_identical(weights(), weights("pair"))
    for rank in (0, 1):
        assert_identical(dict(torch.load(f"rank_{rank}.pth")), weights()["params"])


def test_two_processes_with_a_critic_replay_their_steps_train_as_one_and_resume():
    changes = GAN | {"model_type": "RestorationModel", "train__total_iter": 10, "train__grad_clip": 0.01}
    changes |= {"train__optim_g__eps": 1e-4, "train__optim_d__eps": 1e-4}  # or rounding decides a tiny gradient's step
    assert train(name="alone", **changes) == 0
    write_options(datasets__train__batch_size_per_gpu=2, train__cuda_graph=True, **changes)
    assert [two_ranks("pair"), two_ranks("run", stop_at=5), two_ranks("run")] == [[0, 0], [143, 143], [0, 0]]
    for label in "gd":
        alone, pair, resumed = (weights(name, label=label)["params"] for name in ("alone", "pair", "run"))
        torch.testing.assert_close(pair, alone, rtol=1e-3, atol=1e-5)
        assert_identical(resumed, pair)
    assert_identical(dict(torch.load("rank_1.pth")), weights()["params"])


def test_a_subclass_with_a_step_of_its_own_still_has_its_gradients_reduced(monkeypatch):
    class Own(RestorationModel):
        optimize_parameters = SRModel.optimize_parameters

    monkeypatch.setattr("crwkv_sr.models.safe_model.DistributedDataParallel", lambda net, **_: [net])
    net, models = torch.nn.Identity(), [cls.__new__(cls) for cls in (RestorationModel, Own)]
    for model in models:
        model.opt, model.is_train, model.device = {"dist": True}, True, torch.device("cpu")
    assert [model.model_to_device(net) for model in models] == [net, [net]]


def test_slurm_gets_a_long_timeout_and_workers_that_share_the_cache(monkeypatch):
    Path("scontrol").write_text("#!/bin/sh\n[ $3 = 'node[7-8]' ] && printf 'node7\\nnode8\\n'\n")
    Path("scontrol").chmod(0o755)
    slurm = {"SLURM_PROCID": "5", "SLURM_LOCALID": "1", "SLURM_NTASKS": "8", "SLURM_NODELIST": "node[7-8]"}
    calls, method = [], multiprocessing.get_start_method(allow_none=True)
    monkeypatch.setattr(torch.distributed, "init_process_group", lambda _, timeout: calls.append(timeout))
    monkeypatch.setattr(torch.distributed, "destroy_process_group", lambda: None)
    with (
        mock.patch.dict(os.environ, slurm | {"PATH": str(Path.cwd())}, clear=True),
        joined({"num_gpu": 0, "dist_params": {"backend": None, "port": 29501}}, "slurm"),
    ):
        found = [os.environ[key] for key in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")]
    assert found == ["5", "1", "8", "node7", "29501"]
    assert calls == [timedelta(hours=2)]
    assert multiprocessing.get_start_method(allow_none=True) == method


def test_a_launcher_that_did_not_start_us_is_refused(capsys):
    assert "torchrun" in refusal(train("--launcher", "pytorch"), capsys)
