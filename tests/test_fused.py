"""The CPU's fused operators against their plain-torch definitions, and the fused networks against their equations."""

import copy

import pytest
import torch
from crwkv_sr.kernels.cpu import launch

from crwkv_sr import ops
from crwkv_sr.archs import CRWKV, OmniRWKVSR
from crwkv_sr.ops import tiled
from crwkv_sr.ops.reference import relative_error
from crwkv_sr.ops.tiled_operator import TiledOperator

OPERATORS = [value for value in vars(tiled).values() if isinstance(value, TiledOperator)]
# Between them: one pixel, ragged and whole tiles, a kernel larger than the map, and every width of matrix panel.
SIZES = [
    {"B": 1, "H": 1, "W": 1, "C": 16, "D": 16, "K": 7},
    {"B": 2, "H": 11, "W": 21, "C": 48, "D": 64, "K": 5},
    {"B": 3, "H": 24, "W": 16, "C": 32, "D": 112, "K": 7},
    {"B": 1, "H": 3, "W": 70, "C": 80, "D": 32, "K": 1},
    {"B": 1, "H": 17, "W": 5, "C": 16, "D": 64, "K": 13},
]
each_operator = pytest.mark.parametrize("operator", OPERATORS, ids=lambda operator: operator.name)


def arguments(operator, sizes):
    generator = torch.Generator().manual_seed(0)
    sizes = {**sizes, "E": 2 * sizes["C"], "G": sizes["C"] // 16, "N": 16}
    shapes = [[sizes[axis] if axis.isalpha() else int(axis) for axis in axes] for axes in operator.axes]
    tensors = [
        torch.randn(shape, generator=generator) / (shape[-1] ** 0.5 if len(shape) < 4 else 1) for shape in shapes
    ]
    return [tensor.requires_grad_() for tensor in tensors]


def flags(operator, sizes):
    return (sizes["B"] == 2,) if operator is tiled.vrsm else ()


def outputs_and_gradients(outputs, inputs):
    generator = torch.Generator().manual_seed(1)
    weights = [torch.randn(y.shape, generator=generator).to(y.dtype) for y in outputs]
    return [*outputs, *torch.autograd.grad(outputs, inputs, weights, materialize_grads=True)]


def assert_all_close(names, found, expected, tolerance):
    for name, x, y in zip(names, found, expected, strict=True):
        assert x.shape == y.shape, name
        assert (x.double() - y).norm() <= tolerance * y.norm() + 1e-6, name


@pytest.fixture(autouse=True)
def fresh_memory_is_nan(monkeypatch):
    """So that an output left unwritten, or scratch memory read before it is set, cannot pass by luck."""
    monkeypatch.setattr(launch, "_scratch", lambda threads, floats: torch.empty(threads, floats + -floats % 16))
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


@each_operator
@pytest.mark.parametrize("sizes", SIZES, ids=lambda sizes: "x".join(map(str, sizes.values())))
def test_operator_and_gradients_match_the_definition(operator, sizes):
    inputs = arguments(operator, sizes)
    wide = [x.detach().double().requires_grad_() for x in inputs]
    found = outputs_and_gradients([operator(*inputs, *flags(operator, sizes))], inputs)
    expected = outputs_and_gradients([operator.plain(*wide, *flags(operator, sizes))], wide)
    assert_all_close(["output", *operator.names], found, expected, 1e-5)
    with torch.no_grad():
        assert torch.equal(operator(*inputs, *flags(operator, sizes)), found[0])


@each_operator
def test_opcheck(operator):
    torch.library.opcheck(operator.forward, (*arguments(operator, SIZES[1]), *flags(operator, SIZES[1])))


@each_operator
def test_strided_maps_give_the_same_result(operator):
    inputs = arguments(operator, SIZES[1])
    strided = [x.mT.contiguous().mT if x.dim() > 1 else x for x in inputs]
    assert torch.equal(*(operator(*xs, *flags(operator, SIZES[1])) for xs in (inputs, strided)))


@each_operator
def test_shapes_that_do_not_fit_are_refused_by_name(operator):
    inputs, options = arguments(operator, SIZES[1]), flags(operator, SIZES[1])
    with pytest.raises(ValueError, match=f"^{operator.names[1]} must have shape"):
        operator(inputs[0], inputs[1][1:], *inputs[2:], *options)
    with pytest.raises(ValueError, match="must have shape"):
        operator(*arguments(operator, {**SIZES[1], "C": 24}), *options)
    with pytest.raises(TypeError, match="float32"):
        operator(*(x.double() for x in inputs), *options)


def test_heads_that_do_not_fill_the_width_are_refused():
    *inputs, first_u = arguments(tiled.vrsm, SIZES[1])[:9]
    with pytest.raises(ValueError, match="2 heads of 16 do not make 48"):
        tiled.vrsm(*inputs, first_u[1:], *inputs[5:], first_u[1:], False)


@each_operator
def test_a_second_backward_pass_adds_the_same_gradients(operator):
    """Parameters' gradients are views of one tensor, and kernels work in place: neither may show."""
    inputs = arguments(operator, SIZES[1])
    loss = operator(*inputs, *flags(operator, SIZES[1])).square().sum()
    loss.backward(retain_graph=True)
    once = [x.grad.clone() for x in inputs]
    loss.backward()
    assert all(torch.equal(x.grad, 2 * first) for x, first in zip(inputs, once, strict=True))


def test_layer_norm_copes_with_a_large_mean():
    x, weight, bias = arguments(tiled.layer_norm, SIZES[1])
    expected = tiled.layer_norm.plain((x + 100).double(), weight.double(), bias.double())
    assert relative_error(tiled.layer_norm(x + 100, weight, bias), expected) < 1e-4


SMALL_CRWKV = {"dim": 16, "num_blocks": (1, 1, 0, 1), "num_refinement_blocks": 0, "hidden_ratio": 1}
SMALL_OMNI = {"upscale": 2, "embed_dim": 32, "depths": (1,), "residual_scale": 1.0}
NETWORKS = [
    (CRWKV, SMALL_CRWKV),
    (CRWKV, {**SMALL_CRWKV, "shift": "cts+", "shift_in": "crm"}),
    (OmniRWKVSR, SMALL_OMNI),
    (OmniRWKVSR, {**SMALL_OMNI, "shift": "quad", "bidirectional": True, "channel_mix": "mlp"}),
    (OmniRWKVSR, {**SMALL_OMNI, "shift": "omni", "dilation": 2, "scans": 1}),
]


def perturbed(network_class, options):
    """Start values hide mistakes: several are all zero or all one."""
    torch.manual_seed(0)
    network = network_class(**options)
    for parameter in network.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter)
    return network


@pytest.mark.parametrize(("network_class", "options"), NETWORKS)
def test_fused_network_matches_its_equations(network_class, options):
    network, image = perturbed(network_class, options), torch.rand(2, 3, 13, 19)
    wide = copy.deepcopy(network).double()
    found = outputs_and_gradients([network(image)], list(network.parameters()))
    with ops.plain():
        expected = outputs_and_gradients([wide(image.double())], list(wide.parameters()))
    assert_all_close(["output", *dict(network.named_parameters())], found, expected, 1e-3)


def operators_called(network):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        network(torch.rand(1, 3, 8, 8))
    return {event.name.partition("::")[2] for event in profile.events() if event.name.startswith("crwkv_sr::")}


def test_fusion_is_the_default_and_can_be_switched_off():
    crwkv, omni = CRWKV(**SMALL_CRWKV), OmniRWKVSR(**SMALL_OMNI)
    assert operators_called(crwkv) >= {"crm", "fmix", "channel_mix"}
    assert operators_called(omni) >= {"fold", "vrsm", "channel_mix"}
    assert "layer_norm" in operators_called(OmniRWKVSR(**SMALL_OMNI, channel_mix="mlp"))
    with ops.unfused():
        assert operators_called(omni) == {"wkv6"}
    with torch.autocast("cpu"):
        assert operators_called(omni) == {"wkv6"}
    with ops.plain():
        assert operators_called(omni) == set()


@pytest.mark.parametrize(("network_class", "options"), [NETWORKS[0], NETWORKS[2]])
def test_fused_network_compiles_as_one_graph(network_class, options):
    network, image = perturbed(network_class, options), torch.rand(1, 3, 16, 8)
    compiled = torch.compile(network, fullgraph=True, backend="aot_eager")
    found, expected = (outputs_and_gradients([f(image)], list(network.parameters())) for f in (compiled, network))
    assert_all_close(["output", *dict(network.named_parameters())], found, expected, 1e-4)


@pytest.mark.parametrize("change", ["hook", "adapter"])
def test_a_changed_layer_is_not_bypassed(change):
    network, image = perturbed(OmniRWKVSR, SMALL_OMNI), torch.rand(1, 3, 8, 8)
    doubled, branch = copy.deepcopy(network), network.groups[0][0].channel
    doubled.groups[0][0].channel.value.weight.data *= 2
    if change == "hook":
        branch.value.register_forward_hook(lambda module, inputs, output: 2 * output)
    else:
        branch.value.__class__ = type("Adapter", (torch.nn.Linear,), {"forward": lambda s, x: 2 * x @ s.weight.T})
    torch.testing.assert_close(network(image), doubled(image))


@pytest.mark.parametrize("name", ["norm1", "norm2"])
def test_a_hook_on_a_blocks_norm_is_called(name):
    network, seen = CRWKV(**SMALL_CRWKV), []
    getattr(network.encoders[0][0], name).register_forward_hook(
        lambda module, inputs, output: seen.append(output.shape)
    )
    network(torch.rand(1, 3, 8, 8))
    assert seen == [(1, 8, 8, 16)]
