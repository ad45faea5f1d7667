import json
import os
import pickle
import runpy
import signal
import subprocess
import sys
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import torch
from PIL import Image

from crwkv_sr import ops
from crwkv_sr.bench import (
    GROUPS,
    check,
    commands,
    networks,
    operators,
    peers,
    plan,
    report,
    steps,
    worker,
)
from crwkv_sr.bench.networks import Form, Images
from crwkv_sr.bench.ratios import FASTER, LONGER, ratios
from crwkv_sr.bench.recipes import batch_of
from crwkv_sr.bench.rows import IMPORT, OURS, Case, Figures, Row, Settings
from crwkv_sr.cli import build_parser, main
from crwkv_sr.ops.backends import is_fused
from crwkv_sr.ops.operator import OPERATORS

CPU = Settings(torch.device("cpu"), torch.float32, threads=2)
GPU = Settings(torch.device("cuda:0"), torch.float32, threads=2)
QUICK = Settings(torch.device("cpu"), torch.float32, threads=1, quick=True)
NAMED = peers.Peer("bi_wkv", "vision:run", "vision:run")
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="peak memory is read from /proc")


@pytest.fixture(autouse=True)
def own_process(monkeypatch):
    """Keeps what a measurement sets for its whole process out of the other tests."""
    monkeypatch.setattr("crwkv_sr.bench.timing.keep_all_freed_memory", lambda: None)
    monkeypatch.setattr("crwkv_sr.bench.runner._HUGE_PAGES", {})


def invented_rows(settings):
    """Every row of a full run: ours takes 1 s and 1 MB, others 3 times that if compiled, 5 in channels-last, or 8."""
    rows = []
    for case in plan.Plan(settings, [*peers.BUILT_IN, NAMED], bfloat16=True).cases(GROUPS):
        cost = 1 if case.ours else {"compiled": 3, "channels-last": 5}.get(case.variant, 8)
        cost /= 2 if case.ours and case.variant == "replayed" else 1
        rows.append(Row(case, Figures(cost, cost * 10**6, speed_up=3 if case.variant == "in turns" else None)))
    return rows


def medians(rows):
    return {(item.work, item.subject, item.relation, item.peer): item.median for item in ratios(rows)}


def test_a_cpu_run_gives_each_ratio_against_the_peers_best_format():
    expected = {
        ("restore with sr-x4, float32", "sr-x4", FASTER, "SPAN"): 5,
        ("restore with denoise, bfloat16", "denoise", FASTER, "NAFNet-32"): 5,
        ("bundled x4, bfloat16", "sr-x4", FASTER, "SPAN"): 5,
        ("bundled x4, float32", "sr-x4-large", FASTER, "realesr-general"): 5,
        ("bundled x4, float32", "sharp-x4", FASTER, "SPAN"): 5,
        ("bundled x2, float32", "sr-x2-large", FASTER, "SwinIR-light"): 5,
        ("bundled denoisers, float32", "denoise", FASTER, "SCUNet"): 5,
        ("sr-x4 and its ONNX form, float32", "sr-x4", FASTER, "ONNX Runtime"): 8,
        ("CRWKV inference, float32", OURS, FASTER, "Restormer"): 5,
        ("OmniRWKVSR x4 inference, bfloat16", OURS, FASTER, "SwinIR-light"): 5,
        ("training step of crwkv_small, float32", OURS, FASTER, "unfused"): 3,
        ("crwkv-sr restore --model sr-x4 1x128x128", "no kernels compiled yet", LONGER, IMPORT): 1 / 8,
    }
    assert expected.items() <= medians(invented_rows(CPU)).items()


def test_a_gpu_run_has_the_large_images_the_compiled_layers_and_the_scans_peers():
    rows = invented_rows(GPU)
    assert {
        ("CRWKV inference 1x1024x1024, bfloat16", "Restormer"),
        ("OmniRWKVSR x4 inference 1x512x512, bfloat16", "SwinIR-light"),
        ("training step of crwkv_paper, bfloat16", "unfused"),
        ("training step of omnirwkvsr_paper, bfloat16", "unfused and compiled"),
        ("crwkv-sr train -opt omnirwkvsr_paper", OURS),
        ("bi_wkv B=1 T=262144 C=48 forward+backward, float32", NAMED.name),
        ("wkv6 B=1 T=1048576 C=96 forward+backward, bfloat16", "fla-core"),
    } <= {(row.case.work, row.case.subject) for row in rows}
    pickle.dumps([row.case.measure for row in rows])


def test_on_a_gpu_our_best_form_is_set_against_the_compiled_peers():
    found = {
        (item.work, item.peer): item.each for item in ratios(invented_rows(GPU)) if item.subject in (OURS, "sr-x4")
    }
    assert found["bundled x4, bfloat16", "SPAN"] == [6, 6, 6]
    assert found["CRWKV inference, bfloat16", "Restormer"] == [6, 6]
    assert found["OmniRWKVSR x4 training step 16x48x48, bfloat16", "SwinIR-light"] == [6]


def test_a_named_precision_holds_for_both_sides():
    cases = plan.Plan(replace(CPU, dtype=torch.bfloat16), peers.BUILT_IN).cases(
        ["inference", "bundled", "restore", "onnx"]
    )
    assert {case.dtype for case in cases} == {torch.bfloat16}
    assert "ONNX Runtime" not in {case.subject for case in cases}


def test_a_series_has_the_median_of_the_sizes_that_both_sides_finished():
    rows = []
    for pixels, (ours, theirs) in enumerate([(1, 9), (2, 4), (4, 12), (1, None), (None, 1)]):
        case = partial(Case, f"size {pixels}", measure=None, curve=("series", pixels))
        rows += [Row(case("model", ours=True), Figures(ours)), Row(case("peer"), Figures(theirs))]
    assert (
        " ".join(report.ratios_table(ratios(rows)).split()) == "series model 3.00x as fast as peer (9.00, 2.00, 3.00)"
    )


def test_the_paper_recipes_batch_is_the_papers():
    assert batch_of("omnirwkvsr_paper") == Images(16, 48, 48, 4)


@pytest.mark.parametrize(
    ("peer", "millions"),
    [
        (peers.RESTORMER, 26.1),
        (peers.NAFNET, 29.2),
        (peers.SWINIR, 0.9),
        (peers.SPAN, 0.4),
        (peers.REALESR, 1.2),
        (peers.SCUNET, 17.9),
    ],
)
def test_peers_have_their_published_size(peer, millions):
    pytest.importorskip(peer.package)
    assert round(sum(parameter.numel() for parameter in peer.build().parameters()) / 1e6, 1) == millions


@torch.no_grad()
def test_span_with_merged_weights_computes_what_it_does_in_training():
    SPAN = pytest.importorskip("spandrel.architectures.SPAN").SPAN
    torch.manual_seed(0)
    merged = peers.span()
    torch.manual_seed(0)
    branched, image = SPAN(num_in_ch=3, num_out_ch=3), torch.rand(1, 3, 8, 8)
    assert not any(hasattr(module, "update_params") for module in merged.modules())
    torch.testing.assert_close(merged(image), branched(image), rtol=1e-3, atol=1e-3)


def test_swinir_builds_its_masks_once_and_in_its_own_type():
    pytest.importorskip("spandrel")
    block = peers.swinir_light().bfloat16().layers[0].residual_group.blocks[1]
    assert block.calculate_mask((16, 16)) is block.calculate_mask((16, 16))
    assert block.calculate_mask((16, 8)).dtype == torch.bfloat16


@on_linux
def test_peak_memory_sees_a_buffer_that_torch_never_does():
    """And the calls that are timed take no fresh pages. In a new process, as a row is."""
    script = """
import pickle, resource, sys
from crwkv_sr.bench import timing
held = b"x" * 60_000_000  # an earlier, higher peak must not count
del held
print(timing.measure(lambda: len(b"x" * 40_000_000), pickle.load(sys.stdin.buffer)).peak_bytes)
for _ in range(2):
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    len(b"x" * 140_000_000)
print(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
"""
    peak, faults = subprocess.check_output([sys.executable, "-c", script], input=pickle.dumps(QUICK)).split()
    assert int(faults) < 10
    assert int(peak) == pytest.approx(40e6, rel=0.1)


def watched_convolution(seen):
    """It notes its weight's first value and type, its result's type, and whether fusion is on."""
    network = torch.nn.Conv2d(3, 3, 3, padding=1)
    network.register_forward_hook(
        lambda net, _, y: seen.append((net.weight[0, 0, 0, 0].item(), net.weight.dtype, y.dtype, is_fused()))
    )
    return network


def test_flops_of_a_plain_convolution():
    figures = networks.inference(
        partial(torch.nn.Conv2d, 3, 5, 3, padding=1), Images(1, 8, 6), Form(), QUICK, count_flops=True
    )
    assert (figures.parameters, figures.flops) == (5 * 27 + 5, 2 * 27 * 5 * 48)


@pytest.mark.parametrize(("autocast", "stored"), [(True, torch.float32), (False, torch.bfloat16)])
def test_half_precision_by_autocast_or_by_conversion(autocast, stored):
    seen, settings = [], replace(QUICK, dtype=torch.bfloat16)
    networks.inference(partial(watched_convolution, seen), Images(1, 8, 8), Form(autocast=autocast), settings)
    assert {call[1:3] for call in seen} == {(stored, torch.bfloat16)}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("autocast", [False, True])
def test_any_network_goes_through_restore_in_the_runs_precision(autocast, dtype):
    seen, settings = [], replace(QUICK, dtype=dtype)
    assert networks.restoring(partial(watched_convolution, seen), Images(1, 8, 8), Form(autocast), settings).seconds > 0
    assert seen[-1][1:3] == (torch.float32 if autocast else dtype, dtype)


def test_a_compiled_form_is_compiled(monkeypatch):
    graphs = []
    monkeypatch.setattr(
        torch, "compile", partial(torch.compile, backend=lambda graph, _: graphs.append(graph) or graph)
    )
    networks.inference(partial(torch.nn.Conv2d, 3, 3, 1), Images(1, 8, 8), Form(compiled=True), QUICK)
    assert len(graphs) == 1


@pytest.fixture
def trainable(monkeypatch):
    """Keeps what a trainer sets for its whole process out of the other tests."""
    pytest.importorskip("basicsr")
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", False)


def test_the_step_is_the_recipes_own(trainable):
    trainer = steps.Trainer("omnirwkvsr_small", QUICK)
    before = trainer.model.net_g.stem.weight.clone()
    with ops.plain():
        trainer.step(Images(2, 4, 4, 2))()
    assert type(trainer.model.optimizer_g).__name__ == "Muon"
    assert trainer.model.log_dict["l_pix"] > 0
    assert not torch.equal(trainer.model.net_g.stem.weight, before)


def test_a_peer_takes_the_same_step_in_the_runs_precision(trainable):
    seen, settings = [], replace(QUICK, dtype=torch.bfloat16)
    steps.training_step("crwkv_paper", Images(1, 8, 8), settings, build=partial(watched_convolution, seen), fused=False)
    assert len({call[0] for call in seen}) == len(seen) == 3
    assert {call[2:] for call in seen} == {(torch.bfloat16, False)}


def test_fused_and_unfused_steps_take_turns(trainable, monkeypatch):
    seen = []
    monkeypatch.setattr(steps, "Trainer", partial(steps.Trainer, build=partial(watched_convolution, seen)))
    assert steps.fusion("crwkv_small", Images(1, 8, 8), QUICK).speed_up > 0
    assert [call[3] for call in seen] == [True, True, False, False] * 2


def test_a_cold_start_has_empty_caches_and_a_failed_command_gives_its_last_line(monkeypatch):
    def run(command, env, **_):
        assert os.listdir(env["NUMBA_CACHE_DIR"]) == os.listdir(env["TRITON_CACHE_DIR"]) == []
        assert build_parser().parse_args(command[3:]).command == "restore"
        return subprocess.CompletedProcess(command, 2, "", "a warning\nerror: no room\n")

    monkeypatch.setattr(subprocess, "run", run)
    case = Case("start", OURS, partial(commands.restoring, "sr-x4", compiled=False), starts_process=True)
    assert [row.figures.note for row in worker.take([case], QUICK)] == ["RuntimeError: error: no room"]


def raises(settings):
    raise torch.OutOfMemoryError("too big\nand a long story")


def is_killed(settings):
    os.kill(os.getpid(), signal.SIGKILL)


def hangs(settings):
    time.sleep(600)


@on_linux
def test_a_failing_row_costs_only_itself():
    cases = [Case("work", "peer", measure) for measure in (raises, is_killed, operators.matrix_product)]
    rows = [*worker.take(cases, QUICK), *worker.take([Case("work", "peer", hangs)], replace(QUICK, timeout=0.1))]
    notes = ["OutOfMemoryError: too big", "killed, most likely out of memory", "", "gave up after 0.1 s"]
    assert [row.figures.note for row in rows] == notes
    assert [row.figures.seconds is not None for row in rows] == [False, False, True, False]


def test_a_run_with_a_named_peer(tmp_path, monkeypatch, capsys):
    (tmp_path / "my_peer.py").write_text("def run(w, u, k, v):\n    return w * k + u * v\n")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.setattr(plan.Plan, "bi_wkv", lambda self: self._scan(plan.BI_WKV_LONG))
    assert main(["bench", "--device", "cpu", "--quick", "--only", "bi_wkv", "--peer", "bi_wkv=my_peer:run"]) == 0

    (saved,) = (tmp_path / "results/bench").iterdir()
    document = json.loads(saved.read_text())
    rows = {(row["work"].split()[-2].rstrip(","), row["subject"]): row for row in document["rows"]}
    assert all(row["seconds"] > 0 for row in rows.values())
    assert rows["backward", OURS]["traffic_bytes"] == 8 * 2**14 * 48 * 4
    against = rows["backward", "my_peer:run"]["seconds"] / rows["backward", OURS]["seconds"]
    assert document["ratios"][-1]["median"] == against
    assert capsys.readouterr().out.endswith(f" {against:.2f}x as fast as my_peer:run\n")


def test_the_plot_of_sizes_has_a_column_for_each_series(tmp_path):
    plot = pytest.importorskip("crwkv_sr.bench.plot", exc_type=ImportError)
    rows = [row for row in invented_rows(CPU) if row.case.work.startswith("restore")]
    plot.against_size(tmp_path / "plot.png", rows, "title")
    with Image.open(tmp_path / "plot.png") as picture:
        assert picture.size == (2400, 840)


def test_quality_against_time_takes_a_saved_run_and_the_manuals_scores(tmp_path):
    pytest.importorskip("matplotlib")
    script = runpy.run_path(str(Path(__file__).parents[1] / "benchmarks/quality.py"))
    page = """
| Recipe | Model | Bicubic | Ours | SPAN (0.4 M) | SwinIR-light (0.9 M) |
|---|---|---|---|---|---|
| `set5` | `sr-x4` | 28.4 / 0.8 | **31.9 / 0.9** | 32.2 | |
| `urban100` | `sr-x2` | 26.9 / 0.8 | **31.2 / 0.9** | | 32.8 |
| `urban100` | `sr-x4` | 23.1 / 0.6 | **25.6 / 0.7** | 26.2 | 26.5 |
"""
    report.write_json(run := tmp_path / "run.json", {"hardware": "a CPU", "threads": 2}, invented_rows(CPU))
    rows, (_, x4, denoising) = json.loads(run.read_text())["rows"], script["PANELS"]
    found = script["points"](rows, x4, "bfloat16", script["scores"](page, x4))
    assert sorted(found) == [("SPAN", 5, 26.2, False), ("SwinIR-light", 5, 26.5, False), ("sr-x4", 1, 25.6, True)]
    manual = (script["DOCS"] / "benchmarks.md").read_text(encoding="utf-8")
    assert {"denoise", "NAFNet-32", "Restormer"} <= script["scores"](manual, denoising).keys()
    script["main"]([str(run), "-o", str(tmp_path / "quality.png")])
    with Image.open(tmp_path / "quality.png") as picture:
        assert picture.size == (1368, 432)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--peer", "my_peer:run"], "expected SLOT=module:function"),
        (["--peer", "sr=peer.py"], "expected SLOT=module:function"),
        (["--peer", "sr=no_such_module:build"], "no module named no_such_module"),
        (["--device", "cuda:99"], "this machine has cpu"),
        (["--check", "--avx2"], "--avx2 is for timings"),
        (["--threads", "0"], "at least 1"),
        (["--timeout", "nan"], "above 0"),
    ],
)
def test_bad_arguments_are_refused_before_any_work(arguments, cause, tmp_path, capsys):
    assert main(["bench", "-o", str(tmp_path / "out"), *arguments]) == 2
    assert cause in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_check_passes_on_the_fastest_backend(monkeypatch, capsys):
    fastest = ops.available_backends("cpu")[:1]
    monkeypatch.setattr(ops, "available_backends", lambda device: fastest)
    assert main(["bench", "--check", "--quick", "--device", "cpu"]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert lines[-1] == f"{len(lines) - 2} of {len(lines) - 2} trials within tolerance"
    assert {line.split()[2] for line in lines[1:-1]} == set(OPERATORS) - {"fold_many"}  # which only a GPU needs


@pytest.mark.parametrize("fault", ["output", "gradient", "nan", "launch"])
def test_check_notices_a_faulty_kernel(fault, monkeypatch, capsys):
    def faulty(w, u, k, v, backend):
        if fault == "launch":
            raise RuntimeError("no kernel image")
        w = w.clone()
        w.register_hook(lambda gradient: gradient * {"gradient": 1.01, "nan": torch.nan}.get(fault, 1))
        return ops.reference.bi_wkv(w, u, k, v).float() * (1.001 if fault == "output" else 1)

    monkeypatch.setattr(ops, "bi_wkv", faulty)
    monkeypatch.setattr(check, "scan_trials", lambda tokens: [check.ScanTrial(operators.Scan("bi_wkv", 1, 9, 4))])
    monkeypatch.setattr(check, "OPERATORS", {})
    assert main(["bench", "--check", "--device", "cpu"]) == 1
    assert capsys.readouterr().out.splitlines()[-1].startswith("0 of ")
