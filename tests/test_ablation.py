"""`crwkv-sr ablate`: its rows, its reuse of runs, its statistics and its tables."""

import csv
import math
import shutil
from pathlib import Path

import pytest
from runs import OMNI, TEST, assert_identical, photo, refusal, train, weights, write_options
from scipy import stats

from crwkv_sr import archs, tables
from crwkv_sr.cli import main
from crwkv_sr.studies import ablation
from crwkv_sr.studies.ablation_tables import Ablation, Row, Trial
from crwkv_sr.studies.variants import plan
from crwkv_sr.training import scoring
from crwkv_sr.training.options import read_options

pytestmark = pytest.mark.usefixtures("workspace")

SHIPPED = sorted((Path(__file__).parents[1] / "options/ablations").glob("*.yml"))
SHORT = {"train__total_iter": 4, "logger__save_checkpoint_freq": 2}


def ablate(*flags, **changes):
    return main(["ablate", "-opt", write_options(**SHORT | changes), *flags])


def lines(name="ablation.csv"):
    with Path("results/run_ablation", name).open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


@pytest.fixture
def trained(monkeypatch):
    """The names of the runs that were trained."""
    names, real = [], ablation.train
    monkeypatch.setattr(ablation, "train", lambda opt, **flags: (names.append(opt["name"]), real(opt, **flags)))
    return names


def test_each_change_is_one_run_for_each_seed_and_scores_as_train_and_test_do(trained):
    assert ablate("--vary", "network_g:num_feat=4,6", "train:optim_g:lr=1e-3", "--seeds", "2") == 0
    table, runs = lines(), lines("runs.csv")
    assert [row["variant"] for row in table] == [
        "network_g:num_feat=4",
        "network_g:num_feat=6",
        "train:optim_g:lr=1e-3",
    ]
    assert len(trained) == len(runs) == 6
    assert table[0]["parameters"] == table[2]["parameters"] != table[1]["parameters"]
    first, second = (float(run["psnr"]) for run in runs[2:4])
    assert float(table[1]["psnr"]) == pytest.approx((first + second) / 2)
    assert float(table[1]["psnr_std"]) == pytest.approx(abs(first - second) / 2**0.5)

    assert train(**SHORT, network_g__num_feat=6, manual_seed=4) == 0
    (row,) = scoring.test(read_options(write_options(TEST, network_g__num_feat=6), is_train=False))
    assert row.scores["psnr"] == second
    assert r"network\_g:num\_feat=6 & " in Path("results/run_ablation/ablation.tex").read_text()
    assert f"| {float(table[1]['psnr']):.3f} ± " in Path("results/run_ablation/ablation.md").read_text(encoding="utf-8")


def test_runs_are_reused_until_their_options_change(trained):
    assert ablate("--vary", "network_g:num_feat=6") == 0
    before = lines()
    assert ablate("--vary", "network_g:num_feat=6", logger__print_freq=1) == 0
    assert (len(trained), lines()) == (2, before)
    assert ablate("--vary", "val:self_ensemble=true") == 0
    assert len(trained) == 2 and lines()[0]["psnr"] == before[0]["psnr"] != lines()[1]["psnr"]
    assert ablate("--vary", "network_g:num_feat=6", "--force_yml", "train:optim_g:lr=1e-3", "network_g:num_feat=5") == 0
    assert len(set(trained)) == 4 and lines()[1]["parameters"] == before[1]["parameters"]


def test_runs_of_other_data_or_another_start_are_refused_before_any_trains(trained, capsys):
    assert train(**SHORT) == 0
    shutil.copy("experiments/run/models/net_g_2.pth", "start.pth")
    start = {"path__pretrain_network_g": "start.pth"}
    assert ablate("--vary", "train:optim_g:lr=1e-3", **start) == 0
    shutil.copy("experiments/run/models/net_g_4.pth", "start.pth")
    photo(9).save("gt/0002.png")
    message = refusal(ablate("--vary", "train:optim_g:lr=1e-4", **start), capsys)
    assert "in dataroot_gt, 0002.png changed; in the starting weights, start.pth changed" in message
    assert len(trained) == 2
    shutil.rmtree(f"experiments/run_ablation/{trained[0]}")
    assert ablate("--vary", "train:optim_g:lr=1e-4", **start) == 0
    assert len(trained) == 4


def test_a_stopped_run_continues(trained, capsys):
    assert ablate("--vary", "network_g:num_feat=6") == 0
    name = f"run_ablation/{trained[1]}"
    whole = weights(name)
    for file in ("models/net_g_latest.pth", "models/net_g_4.pth", "training_states/4.state"):
        Path("experiments", name, file).unlink()
    assert ablate("--vary", "network_g:num_feat=6") == 0
    assert "Resuming after iteration 2" in capsys.readouterr().out
    assert_identical(weights(name), whole)


def test_a_run_that_diverges_leaves_the_other_rows(capsys):
    assert ablate("--vary", "train:optim_g:lr=1e30,1e-3") == 1
    assert "lr=1e30, seed 3, failed" in capsys.readouterr().err
    assert [bool(row["psnr"]) for row in lines()] == [True, False, True]


@pytest.mark.parametrize(
    ("flags", "changes", "words"),
    [
        ([], {}, "nothing differs"),
        (["--vary", "network_g:num_feat=4"], {}, "nothing differs"),
        (["--vary", "network_g:num_feat"], {}, "section:key=A,B"),
        (["--vary", "network_g:num_feat=[1,2"], {}, "section:key=A,B"),
        (["--vary", "network_g:num_feet=6"], {}, "did you mean num_feat"),
        (["--vary", "manual_seed=1,2"], {}, "--seeds"),
        (["--vary", "network_g:num_feat=6", "--seeds", "0"], {}, "--seeds"),
        (["--vary", "network_g:num_feat=6"], {"datasets__val": None}, "datasets:val"),
        (["--vary", "network_g:num_feat=6", "network_g:upscale=3"], {}, "the row network_g:upscale=3"),
        (["--vary", "network_g:embed_dim=32,20"], {"network_g": OMNI}, "multiple of head_size"),
        (["--vary", "datasets:train:dataroot_gt=missing"], {}, "the row datasets:train:dataroot_gt=missing"),
        (["--vary", "datasets:train:gt_size=64"], {}, "the row datasets:train:gt_size=64"),
        (["--base", "crwkv_short"], {}, "has no rows"),
    ],
)
def test_a_fault_in_any_row_is_found_before_anything_trains(flags, changes, words, capsys):
    assert words in refusal(ablate(*flags, **changes), capsys)
    assert not Path("experiments").exists()


def test_values_may_hold_commas_and_a_default_is_the_base():
    vary = ["network_g:depths=[1],[1, 1]", "train:pixel_opt={type: CharbonnierLoss, eps: 1e-6}", "network_g:scans=2"]
    variants = plan(write_options(network_g=OMNI), vary).variants
    assert [variant.is_base for variant in variants] == [True, False, False, True]
    assert variants[1].opt["network_g"]["depths"] == [1, 1]
    assert variants[2].opt["train"]["pixel_opt"] == {"type": "CharbonnierLoss", "eps": 1e-6}
    assert variants[0].run == variants[3].run


def test_an_ablation_file_finds_its_base_beside_it():
    Path("paper").mkdir()
    write_options(file="paper/small.yml")
    Path("paper/widths.yml").write_text("base: small.yml\nrows:\n  wide: [network_g:num_feat=8, network_g:num_block=2]")
    table = plan("paper/widths.yml")
    assert (table.name, [variant.label for variant in table.variants]) == ("widths", ["base", "wide"])
    assert table.variants[1].opt["network_g"]["num_block"] == 2


@pytest.mark.parametrize("file", SHIPPED, ids=lambda file: file.stem)
def test_a_shipped_table_has_distinct_rows_on_the_papers_base_and_on_the_short_one(file):
    network = file.stem.partition("_")[0]
    for base, name in ((None, f"{network}_paper"), (f"{network}_short",) * 2):
        variants = plan(file.stem, base=base).variants
        assert len({variant.run for variant in variants}) == len(variants) > 1
        assert [variant.opt["name"] for variant in variants if variant.is_base] == [name]
    for variant in variants:
        arguments = variant.opt["network_g"]
        getattr(archs, arguments.pop("type"))(**arguments)


def test_the_interval_is_that_of_a_paired_t_test():
    column, scores = ("set", "psnr"), ([30.0, 30.4, 29.9], [30.2, 30.5, 30.2])
    rows = [
        Row(str(i), (), i == 0, 1, [Trial(seed, Path(), {column: x}) for seed, x in enumerate(found)])
        for i, found in enumerate(scores)
    ]
    found = Ablation(rows, Path()).summary(rows[1], column)
    interval = stats.ttest_rel(*scores[::-1]).confidence_interval()
    assert (found.change - found.margin, found.change + found.margin) == pytest.approx(tuple(interval))
    for row in rows:
        del row.trials[1:]
    assert math.isnan(Ablation(rows, Path()).summary(rows[1], column).std)
    assert Ablation(rows, Path()).cells()[2] == ["1", "1", "30.200", "+0.200"]


def test_labels_stay_text():
    cells = [["a", "b"], [r"[x] 5% & a_b|\c *d*", "1 ± 2"]]
    assert r"| [x] 5% \& a_b\|\\c \*d\* | 1 ± 2 |" in tables.markdown(cells, "")
    assert r"{[}x{]} 5\% \& a\_b$|$\textbackslash{}c {*}d{*} & 1 $\pm$ 2 \\" in tables.latex(cells, "")
    latex = tables.latex([["a"], ["σ ≥ 25, −FMix --ensemble é 結"]], "")
    assert r"$\sigma$ $\geq$ 25, $-$FMix -{}-ensemble é (U+7D50) \\" in latex
