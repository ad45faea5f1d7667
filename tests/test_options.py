"""Option files: what they mean, and what is refused."""

import codecs
import json
import logging
from pathlib import Path

import pytest
import torch
from basicsr.archs.srresnet_arch import MSRResNet
from basicsr.models.sr_model import SRModel
from basicsr.utils.registry import ARCH_REGISTRY, DATASET_REGISTRY, MODEL_REGISTRY
from hypothesis import given, settings
from hypothesis import strategies as st
from jsonschema import Draft202012Validator
from runs import PAIRS, PSNR, TRAIN, refusal, train, weights, write_options

from crwkv_sr.cli import main
from crwkv_sr.config.safe_yaml import parse
from crwkv_sr.data import RestorationDataset
from crwkv_sr.data.degradations import TYPES
from crwkv_sr.errors import InputError
from crwkv_sr.training.options import find_options, read_options

RECIPES = sorted((Path(__file__).parents[1] / "options").glob("t*/*.yml"))

pytestmark = pytest.mark.usefixtures("workspace")


def read(*overrides, **changes):
    return read_options(write_options(**changes), is_train=True, overrides=overrides)


@pytest.mark.parametrize(
    ("key", "nearest"),
    [
        ("manual_sed", "manual_seed"),
        ("datasets:train:use_hfilp", "use_hflip"),
        ("datasets:train:batch_size", "batch_size_per_gpu"),
        ("network_g:num_feats", "num_feat"),
        ("path:pretrained_network_g", "pretrain_network_g"),
        ("train:ema_dacay", "ema_decay"),
        ("train:optim_g:weight_deacy", "weight_decay"),
        ("train:scheduler:gama", "gamma"),
        ("train:pixel_opt:loss_wieght", "loss_weight"),
        ("val:self_ensamble", "self_ensemble"),
        ("val:metrics:psnr:test_y_chanel", "test_y_channel"),
        ("logger:print_frq", "print_freq"),
        ("dist_params:backnd", "backend"),
    ],
)
def test_a_misspelt_key_is_refused_with_the_nearest(key, nearest):
    message = f"{key} is not an option; did you mean {nearest}?"
    with pytest.raises(InputError, match=message):
        read(**{key.replace(":", "__"): 1})
    with pytest.raises(InputError, match=message):
        read(f"{key}=1")


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("ema_decay=0.9", "ema_decay is not an option"),
        ("train:save_img=true", "train:save_img is not an option"),
        ("model_type=RestorationModle", "did you mean RestorationModel"),
        ("network_g:type=CRWVK", "did you mean CRWKV"),
        ("train:optim_g:type=adamw", "did you mean AdamW"),
        ("train:total_iter=~", "train:total_iter is missing"),
        ("train:total_iter=2.5", "train:total_iter must be a whole number"),
        ("train:optim_g:lr=fast", "train:optim_g:lr must be a number"),
        ("train:optim_g:lr=0,001", "train:optim_g:lr must be a number"),
        ("train:ema_decay=1", "ema_decay must be less than 1, not 1"),
        ("train:amp=true", "train:amp must be 'auto', 'bfloat16', 'float16' or False"),
        ("train:pixel_opt={type: LineLoss, emphasis: -1}", "train:pixel_opt:emphasis"),
        ("train:pixel_opt=L1Loss", "train:pixel_opt must be a section"),
        ("val:metrics:psnr:test_y_channel=flase", "must be true or false"),
        ("val:metrics:pnsr:crop_border=4", "val:metrics:pnsr is misspelt"),
        ("val:metrics:psnr:type=calculate_psnr_pt", r"did you mean calculate_psnr\?"),
        ("val:tile=8", "val:tile: the tile size"),
        ("val=~", "validation sets would not be used"),
        ("path:param_key_g=param_ema", "must be params or params_ema"),
        ("datasets:valid:name=x", "must be called val or val_NAME"),
        ("datasets:val:scale=4", "but scale is 2"),
        ("scale:x=1", "scale is not a section"),
        ("train:grad_clip=true", "train:grad_clip must be a number, not True"),
        ("num_gpu=all", "num_gpu must be 'auto' or a whole number, not the text 'all'"),
        ("datasets:train:zoom=[1, 99]", "datasets:train:zoom:1 must be less than or equal to 16, not 99"),
        (
            "datasets:train:sources=[{wieght: 2}]",
            "datasets:train:sources:0:wieght is not an option; did you mean weight",
        ),
        ("network_g={type: CRWKV, shift: ctx}", "network_g:shift must be 'cts', "),
        ("network_g={type: CRWKV, num_blocks: [1, -1]}", "network_g:num_blocks:1 must be greater than or equal to 0"),
        ("network_g={type: OmniRWKVSR, scale: 2}", "network_g:scale is not an option; did you mean upscale"),
        ("total_iter", "section:key=value"),
    ],
)
def test_a_wrong_value_is_refused_by_name(override, message):
    with pytest.raises(InputError, match=message):
        read(override)


def test_a_stock_model_refuses_the_options_that_its_step_would_ignore():
    with pytest.raises(InputError, match="train:amp is not an option"):
        read(model_type="SRGANModel", train__amp="bfloat16")


class Plugin(SRModel):
    """Reads its keys in ways that no search of its source would find. opt['only_in_a_comment']"""

    def init_training_settings(self):
        super().init_training_settings()
        Plugin.seen = [self.opt[section][f"my_{section}"] for section in ("train", "val", "path")] + [self.opt["mine"]]
        Plugin.placed = torch.ones(1).cuda().device.type


class OpenNet(MSRResNet):
    def __init__(self, **settings):
        OpenNet.seen = settings.pop("copy")
        super().__init__(**settings)


class PluginData(RestorationDataset):
    pass


def test_keys_of_other_peoples_classes_pass(monkeypatch, caplog):
    for registry, cls in ((MODEL_REGISTRY, Plugin), (ARCH_REGISTRY, OpenNet), (DATASET_REGISTRY, PluginData)):
        monkeypatch.setitem(registry._obj_map, cls.__name__, cls)
    keys = {"train__my_train": 1, "val__my_val": [2], "path__my_path": "x", "mine": {"a": None}, "train__amp": "O2"}
    keys |= {"network_g__copy": 3, "datasets__train__stride": 2, "train__optim_g__type": "AdamW"}
    types = {"model_type": "Plugin", "network_g__type": "OpenNet", "datasets__train__type": "PluginData"}
    cuda = torch.Tensor.cuda
    assert train(train__total_iter=1, **types, **keys) == 0
    assert (Plugin.seen, Plugin.placed, OpenNet.seen) == ([1, [2], "x", {"a": None}], "cpu", 3)
    assert torch.Tensor.cuda is cuda

    with pytest.raises(InputError, match="train:total_iter must be a whole number"):
        read("train:total_iter=many", **types)
    with pytest.raises(InputError, match="datasets:val:stride is not an option"):
        read("datasets:val:stride=2", **types)
    monkeypatch.setattr(logging.getLogger("basicsr"), "handlers", [caplog.handler])
    read("train:warmup_itre=5", **types)
    assert "warmup_itre is left to Plugin; did you mean warmup_iter?" in caplog.text


def test_the_shipped_json_schema_is_current_and_agrees_with_the_launcher(capsys):
    shipped = json.loads((RECIPES[0].parents[1] / "schema.json").read_bytes())
    assert main(["schema"]) == 0
    # Only what is ours: the arguments of BasicSR's and torch's classes differ from version to version.
    ours = [_our_keys(schema) for schema in (shipped, json.loads(capsys.readouterr().out))]
    assert ours[0] == ours[1], "run: crwkv-sr schema > options/schema.json"
    Draft202012Validator.check_schema(shipped)
    validator = Draft202012Validator(shipped)
    for recipe in RECIPES:
        validator.validate(parse(recipe.read_bytes(), recipe.name))

    def valid(**changes):
        return validator.is_valid(parse(Path(write_options(**changes)).read_bytes(), ""))

    assert valid(train__amp=None) and valid(model_type="Plugin", mine=1) and valid(datasets__val={"type": "X", "a": 1})
    assert not valid(train__ema_dacay=0.9)
    assert not valid(network_g={"type": "CRWKV", "shift": "ctx"})
    assert not valid(datasets__val__degradation=["bicubic", {"type": "jpeg", "quality": [1, 101]}])
    assert not valid(val__metrics__psnr__test_y_chanel=True)


def _our_keys(schema):
    parts = {"file": schema["then"], "dataset": schema["$defs"]["dataset"]["then"]} | schema["$defs"]
    cases = [case for kind in ("network", "step") for case in parts[kind]["allOf"]]
    parts |= {case["if"]["properties"]["type"]["enum"][0]: case["then"] for case in cases}
    names = ("file", "MixedSource", "Paths", "train", "Val", "Logger", "CRWKV", "OmniRWKVSR", *TYPES)
    return {name: sorted(parts[name]["properties"]) for name in names}


def test_a_repeated_key_is_refused():
    with pytest.raises(InputError, match="line 4: the key lr is given twice"):
        parse("optim_g:\n  lr: 1\n  type: Adam\n  lr: 2\n", "file")
    with pytest.raises(InputError, match="gives scale twice"):
        read("scale=2", "scale=3")


def test_an_overridden_seed_is_the_one_used():
    assert train("--force_yml", "manual_seed=5", name="forced") == train(manual_seed=5) == train(name="other") == 0
    first = [weights(name)["params"]["conv_first.weight"] for name in ("forced", "run", "other")]
    assert first[0].equal(first[1])
    assert not first[0].equal(first[2])


def test_none_clears_an_option_but_is_a_choice_of_shift_in():
    opt = read("train:scheduler=None", "path:resume_state=none", "network_g:shift_in=none", network_g={"type": "CRWKV"})
    assert (opt["train"]["scheduler"], opt["path"]["resume_state"], opt["network_g"]["shift_in"]) == (
        None,
        None,
        "none",
    )


def test_numbers_are_numbers_and_names_are_text():
    assert parse("{lr: 1e-4, at: [2e5, 1.5E3, !!float 5e3], n: 010, m: 1_000}", "") == {
        "lr": 0.0001,
        "at": [200_000, 1500, 5000],
        "n": 10,
        "m": 1000,
    }
    for name in ("001", "1e5", "no", "2025-01-31", "1.10"):
        assert parse(f"name: {name}", "")["name"] == read(f"name={name}")["name"] == name
    opt = read("train:total_iter=2e5", "train:optim_g:betas=[0.9, 99e-2]", "datasets:val:filename_tmpl={}x2")
    assert repr(opt["train"]["total_iter"]) == "200000"
    assert opt["train"]["optim_g"]["betas"] == [0.9, 0.99]
    assert opt["datasets"]["val"]["filename_tmpl"] == "{}x2"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_saved_on_windows_mean_the_same(encoding):
    clean = read(name="größe")
    Path("windows.yml").write_text("# größe\n" + Path("run.yml").read_text(), encoding, newline="\r\n")
    assert Path("windows.yml").read_bytes().startswith((codecs.BOM_UTF8, codecs.BOM_UTF16))
    assert read_options("windows.yml", is_train=True) == clean


def test_merge_keys_work_and_an_override_changes_one_use():
    Path("merged.yml").write_text(
        "name: m\nmodel_type: SRModel\ndatasets:\n"
        "  test_1: &pairs {name: a, type: PairedImageDataset, dataroot_gt: gt, io_backend: {type: disk}}\n"
        "  test_2: {<<: *pairs, name: b}\n"
    )
    sets = read_options("merged.yml", is_train=None, overrides=["datasets:test_2:io_backend:type=lmdb"])["datasets"]
    assert [(s["name"], s["dataroot_gt"], s["io_backend"]["type"]) for s in sets.values()] == [
        ("a", "gt", "disk"),
        ("b", "gt", "lmdb"),
    ]


def test_options_cannot_run_code(capsys):
    call = "!!python/object/apply:os.mkdir [ran]"
    Path("tagged.yml").write_text(f"name: {call}\n")
    assert "is not allowed" in refusal(main(["train", "-opt", "tagged.yml"]), capsys)
    for override in (f"scale={call}", "scale=[__import__('os').mkdir('ran')]", 'a"];os.mkdir("ran")#=1'):
        refusal(train("--force_yml", override), capsys)
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    "source",
    [
        "a0: &a0 [x, x]\n" + "".join(f"a{i + 1}: &a{i + 1} [{f'*a{i}, ' * 9}]\n" for i in range(12)),
        "a0: &a0 {x: 1}\n" + "".join(f"a{i + 1}: &a{i + 1} {{<<: [{f'*a{i}, ' * 9}]}}\n" for i in range(12)),
        "a: &a [*a]",
        "[" * 1000 + "]" * 1000,
        "#" * 2**20,
    ],
    ids=["aliases", "merges", "cycle", "depth", "size"],
)
def test_options_cannot_expand_without_bound(source):
    with pytest.raises(InputError, match=r"more than|larger than"):
        parse(source, "file")


@pytest.mark.parametrize("name", ["../gt", "/tmp/x", "a/b", "a\\b", "..", ""])
def test_a_name_cannot_be_a_path(name, capsys):
    assert "name must be a plain name" in refusal(train(name=name), capsys)
    assert sorted(path.name for path in Path().iterdir()) == ["gt", "lq", "run.yml"]


def test_only_the_flag_debugs():
    assert read(name="debugged")["logger"]["save_checkpoint_freq"] == 4
    opt = read_options("run.yml", is_train=True, overrides=["name=run"], debug=True)
    assert (opt["name"], opt["logger"]["print_freq"], opt["val"]["val_freq"]) == ("debug_run", 1, 8)


def test_stock_keys_are_accepted():
    loader = {"dataset_enlarge_ratio": 100, "prefetch_mode": "cuda", "pin_memory": True, "num_prefetch_queue": 1}
    opt = read(
        model_type="SwinIRModel",
        network_g={"type": "SwinIR", "upscale": 2, "window_size": 8},
        datasets__train=TRAIN["datasets"]["train"] | loader | {"filename_tmpl": "{}", "meta_info_file": None},
        datasets__val_2=PAIRS | {"name": "second", "color": "y"},
        path={"pretrain_network_g": None, "param_key_g": "params_ema", "strict_load_g": False, "resume_state": None},
        val__metrics={"psnr": PSNR | {"better": "higher"}, "niqe": {"type": "calculate_niqe", "crop_border": 4}},
        logger__wandb={"project": None, "resume_id": None},
        dist_params={"backend": "nccl", "port": 29500},
        find_unused_parameters=True,
    )
    assert opt["val"]["metrics"]["niqe"]["better"] == "lower"


@pytest.mark.parametrize("recipe", RECIPES, ids=lambda path: path.stem)
def test_a_shipped_recipe_is_found_by_name_and_valid(recipe):
    kind = recipe.parent.name
    assert find_options(f"options/{kind}/{recipe.name}").read_bytes() == recipe.read_bytes()
    assert read_options(recipe.stem, is_train=None)["is_train"] == (kind == "train")


def test_a_missing_file_is_not_mistaken_for_a_recipe():
    for path in ("mine/set5.yml", "options/mine/set5.yml"):
        with pytest.raises(InputError, match=r"no such option file$"):
            find_options(path)
    with pytest.raises(InputError, match="did you mean urban100"):
        find_options("urban10")


def _keys(values, prefix=""):
    for key, value in values.items():
        yield prefix + key
        if isinstance(value, dict):
            yield from _keys(value, f"{prefix}{key}:")


def test_any_value_is_either_taken_or_refused_in_words():
    values = ["~", "0", "-1", "1.5", ".nan", "1e999", "true", "text", "[]", "[1, x]", "{}", "{a: 1}", "!!int x", "'"]
    write_options()

    @settings(max_examples=200, derandomize=True, deadline=None, database=None)
    @given(st.sampled_from(list(_keys(TRAIN))), st.sampled_from(values))
    def attempt(key, value):
        try:
            assert read_options("run.yml", is_train=True, overrides=[f"{key}={value}"])["train"]["total_iter"] == 8
        except InputError as error:
            assert str(error).startswith(("run.yml: ", "--force_yml "))

    attempt()
