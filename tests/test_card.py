"""What `restore` decides and does on a GPU, with the CPU standing in for the card."""

import gc
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import pytest
import torch
from networks import SMALL_CRWKV, SMALL_OMNI
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

import crwkv_sr
from crwkv_sr import ops
from crwkv_sr.archs import CRWKV, OmniRWKVSR
from crwkv_sr.checkpoints.description import Description
from crwkv_sr.inference import pipeline, precision, replay
from crwkv_sr.inference.recipe import Recipe, Settings
from crwkv_sr.inference.stage import Stage
from crwkv_sr.inference.tiling import sizes

pytestmark = pytest.mark.usefixtures("in_float32")
GB = 10**9


class Graph(TorchDispatchMode):
    """As a CUDA graph does, it repeats the kernels that it saw on the very same memory, and no Python round them."""

    def __init__(self):
        super().__init__()
        self.kernels, self.replays = [], 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        assert not isinstance(result, bool | int | float), f"{function} would wait for the card"
        self.kernels.append((function, *tree_map(fixed, (args, kwargs or {}, result))))
        return result

    def replay(self):
        self.replays += 1
        for function, args, kwargs, result in self.kernels:
            for old, new in zip(tree_leaves(result), tree_leaves(function(*args, **kwargs)), strict=True):
                if old.data_ptr() != new.data_ptr():
                    old.copy_(new)

    def pool(self):
        return None


def fixed(value):
    return value.detach() if isinstance(value, torch.Tensor) else value


@pytest.fixture
def card(monkeypatch):
    card = SimpleNamespace(memory=80 * GB, graphs=[])

    @contextmanager
    def recording(graph, pool, stream, capture_error_mode):
        card.graphs.append(graph)
        with graph:
            yield

    monkeypatch.setattr(sizes, "card_memory", lambda device: card.memory)
    monkeypatch.setattr(torch.cuda, "CUDAGraph", Graph)
    monkeypatch.setattr(torch.cuda, "graph", recording)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: None)
    monkeypatch.setattr(replay, "_recording_stream", lambda device: None)
    return card


def picture(*shape, seed=0):
    return torch.rand(*shape, generator=torch.Generator().manual_seed(seed))


def small(kind):
    torch.manual_seed(0)
    return kind(**SMALL_CRWKV if kind is CRWKV else SMALL_OMNI, head_scale=0.1).eval()


@pytest.mark.parametrize("model", ["denoise", "photo-x2"])
def test_tiles_follow_the_size_of_the_card(card, model):
    net, tiles = crwkv_sr.load(model), []
    for card.memory in 2 * GB, 8 * GB, 24 * GB, 80 * GB, 141 * GB:
        tiling = sizes.choose(net, 3000, 4000, None, None, sizes.room(torch.device("cpu")))
        pixels = tiling.tile**2 * tiling.batch if tiling.tile else 3000 * 4000 * tiling.pictures
        assert pixels * sizes.bytes_per_pixel(net) + 5 * tiling.kept <= card.memory / 2
        tiles.append(tiling.tiles(3000, 4000))
    assert tiles == sorted(tiles, reverse=True) and tiles[0] > 16 and tiles[-1] <= (1 if model == "denoise" else 6)
    assert sizes.choose(net, 3000, 4000, 512, None, sizes.room(torch.device("cpu"))).tile == 512


@pytest.mark.parametrize("kind", [CRWKV, OmniRWKVSR])
@pytest.mark.parametrize("fault", ["small", "busy"])
def test_a_small_or_busy_card_works_in_tiles(card, kind, fault):
    net, x, widths, calls = small(kind), picture(3, 150, 200), [], []
    whole = crwkv_sr.restore(net, x)

    def allocate(_, inputs):
        if inputs[0].shape[:3].numel() > 100 * 100:
            raise torch.OutOfMemoryError
        widths.append(inputs[0].shape[2])

    net.stem.register_forward_pre_hook(allocate)
    card.memory = 2 * sizes.bytes_per_pixel(net) * (100 * 100 if fault == "small" else 400 * 400)
    result = crwkv_sr.restore(net, x, progress=lambda *call: calls.append(call))
    assert len(widths) > 4 and (result - whole).abs().mean() < 3e-3
    assert calls == sorted(set(calls)) and calls[-1][0] == calls[-1][1]


def test_a_card_with_no_room_at_all_says_so(card):
    net = small(CRWKV)
    net.register_forward_pre_hook(lambda *_: (_ for _ in ()).throw(torch.OutOfMemoryError("out of memory")))
    with pytest.raises(torch.OutOfMemoryError):
        crwkv_sr.restore(net, picture(3, 9, 9))


class OnCard(torch.Tensor):
    """Holds values, but says that it lies on the meta device. NumPy cannot read it."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values):
        with torch.inference_mode(False):
            self = cls._make_wrapper_subclass(cls, values.shape, values.stride(), dtype=values.dtype, device="meta")
        self.held = values
        return self

    def tolist(self):
        return self.held.tolist()

    @classmethod
    def __torch_dispatch__(cls, *_):
        raise AssertionError("outside of Bus")


class Bus(TorchDispatchMode):
    """Computes on `OnCard`, refuses to mix it with the host's tensors, and notes the bytes that go down to the host."""

    def __init__(self):
        super().__init__()
        self.down = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, function._opname
        if name in ("to", "type_as", "new_tensor"):
            with self:
                return function.decompose(*args, **kwargs)
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        on_card = [isinstance(x, OnCard) for x in tensors]
        if any(on_card) and name != "copy_":
            hosts = [x for x in (tensors[:1] if name == "index" else tensors) if not isinstance(x, OnCard) and x.dim()]
            assert not hosts, f"{function} mixes devices"
        stays = any(on_card)
        if kwargs.get("device") is not None:
            stays, kwargs = kwargs["device"].type == "meta", {**kwargs, "device": torch.device("cpu")}
        plain_args, plain_kwargs = tree_map(lambda x: getattr(x, "held", x), (args, kwargs))
        result = function(*plain_args, **plain_kwargs)
        if (name == "copy_" and on_card == [False, True]) or (name == "_to_copy" and on_card[0] and not stays):
            self.down.append(result.nbytes)
        if function._schema.is_mutable:
            return kwargs.get("out", args[0])
        return tree_map(lambda x: OnCard(x) if stays and isinstance(x, torch.Tensor) else x, result)


def moved(net):
    for module in net.modules():
        for tensors in module._parameters, module._buffers:
            tensors.update({name: OnCard(x.detach()) for name, x in tensors.items() if x is not None})
    return net


@pytest.mark.parametrize(
    ("dtype", "is_on_card", "options"),
    [
        (torch.uint8, False, {}),
        (torch.uint16, True, {"scale": 1.5, "strength": 0.5}),
        (torch.float32, True, {"strength": (0.5, 0.5), "value_range": (0.2, 0.6), "nodata": 0}),
    ],
    ids=["from the host", "resized", "with gaps"],
)
def test_nothing_leaves_the_card_but_a_result_for_the_host(card, dtype, is_on_card, options):
    x = (picture(72, 80, 4) * (1 if dtype.is_floating_point else torch.iinfo(dtype).max)).to(dtype)
    x[:9, :, 3], x[20:24, 20:24], card.memory = 0, 0, 12 * 10**6

    def restored(networks, pixels):
        steps = Recipe.of(networks, Settings(**options), torch.device("cpu")).steps(72, 80)
        assert Stage(networks[0], 1, steps.settings, 72, 80).tiles > 1
        return pipeline.run(steps, pixels)

    networks = [small(CRWKV), small(OmniRWKVSR)]
    for net in networks:
        net.crwkv_sr_description = Description(degradation="photo")
    with ops.using("torch"):
        expected, networks, x = restored(networks, x), [moved(net) for net in networks], OnCard(x) if is_on_card else x
        with Bus() as bus:
            result = restored(networks, x)
    assert isinstance(result, OnCard) == is_on_card
    assert sum(bus.down) == (0 if is_on_card else expected[..., :3].nbytes)
    assert (getattr(result, "held", result).float() - expected.float()).abs().max() <= expected.float().max() / 200


@pytest.mark.parametrize("kind", [CRWKV, OmniRWKVSR])
def test_a_repeated_shape_is_replayed_with_new_pictures_and_new_weights(card, kind):
    net = small(kind)
    for seed in range(5):
        net.head.bias.data += 0.01
        x = picture(3, 16, 24, seed=seed)
        torch.testing.assert_close(crwkv_sr.restore(net, x), net(x[None])[0].clamp(0, 1))
    assert [graph.replays for graph in card.graphs] == [3]


EDITS = {
    "hook": lambda net: net.head.register_forward_hook(lambda _, inputs, output: -output),
    "module": lambda net: setattr(net.groups[0][0], "channel", torch.nn.Tanh()),
    "weight": lambda net: setattr(net.head.weight, "data", -net.head.weight.data),
    "setting": lambda net: setattr(net, "bicubic_base", True),
}


@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_ends_the_replay(card, edit):
    net, x = small(OmniRWKVSR), picture(3, 16, 24)
    for _ in range(3):
        crwkv_sr.restore(net, x)
    EDITS[edit](net)
    torch.testing.assert_close(crwkv_sr.restore(net, x), net(x[None])[0].clamp(0, 1))
    assert [graph.replays for graph in card.graphs] == [1]


def test_recordings_are_few_and_go_with_their_network(card, monkeypatch):
    monkeypatch.setattr(replay, "_SHAPES", 2)
    net = small(OmniRWKVSR)
    for width in sorted([*range(1, 6)] * 3):
        crwkv_sr.restore(net, picture(3, 4, width))
    assert len(card.graphs) == 5 and len(replay._recordings[net]._recorded) <= 2
    del net
    gc.collect()
    assert not replay._recordings


@pytest.mark.parametrize(("has_bfloat16", "expected"), [(True, torch.bfloat16), (False, torch.float32)])
def test_a_gpu_gets_bfloat16_if_it_has_it(monkeypatch, has_bfloat16, expected):
    monkeypatch.setattr(torch.cuda, "device", nullcontext)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: has_bfloat16)
    weight = SimpleNamespace(dtype=torch.float32, device=torch.device("cuda"))
    monkeypatch.setattr(precision, "weight_of", lambda net: weight)
    assert precision.compute_dtype(small(CRWKV), "auto") == expected
