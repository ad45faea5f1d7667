from functools import partial

import pytest
import torch
from scans import KERNELS, assert_agrees, place, results, strided  # noqa: F401

from crwkv_sr.ops import bi_wkv, portable, reference

# ruff: noqa: F811 (the fixture)


def arguments(device, batch=2, tokens=150, channels=20):
    w, u = torch.linspace(-5, 3, channels) / tokens, torch.randn(channels) / tokens
    return [x.to(device) for x in (w, u, *torch.randn(2, batch, tokens, channels))]


def sized(place):
    return arguments(place.device, 2, 37, 5) if place.interpreted else arguments(place.device)


def check(place, inputs):
    assert_agrees(partial(bi_wkv, backend=place.backend), reference.bi_wkv, inputs, "wukv")


def test_the_definition_on_three_tokens():
    w, u, k, v = torch.tensor([0.5]), torch.tensor([0.3]), torch.tensor([0.1, 0.2, 0.4]), torch.tensor([1.0, 2.0, 4.0])
    weights = torch.tensor([0.1 + 0.3, 0.2, 0.4 - 0.5]).exp()
    first = reference.bi_wkv(w, u, k.view(1, 3, 1), v.view(1, 3, 1))[0, 0, 0]
    assert first.item() == pytest.approx((weights @ v / weights.sum()).item())


@pytest.mark.parametrize("shape", [(1, 1, 1), (1, 2, 3), (3, 32, 16), (2, 45, 7), (1, 700, 48), (2, 129, 130)], ids=str)
def test_shapes(place, shape):
    if place.interpreted and shape[1] > 100:
        pytest.skip("too slow for the interpreter")
    check(place, arguments(place.device, *shape))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_half_precision(place, dtype):
    w, u, k, v = sized(place)
    check(place, [w, u, k.to(dtype), v.to(dtype)])


HARSH = {
    "strong decay and growth": lambda w, u, k, v: (torch.linspace(-20, 20, len(w)).to(w), u, k, v),
    "decay only": lambda w, u, k, v: (torch.linspace(0.1, 3, len(w)).to(w), u, k, v),
    "wide keys": lambda w, u, k, v: (w, u, 40 * k, v),
    "wide keys, strong decay": lambda w, u, k, v: (5 * torch.randn_like(w), u, 40 * k, v),
    "huge keys": lambda w, u, k, v: (w, u, k + 1e4, v),
    "masked keys": lambda w, u, k, v: (w, u, torch.cat([k[:, :-20] - 1e9, k[:, -20:]], 1), v),
    "large u": lambda w, u, k, v: (w, torch.linspace(-30, 30, len(w)).to(w), 8 * k, v),
}


@pytest.mark.parametrize("case", HARSH)
def test_harsh_inputs(place, case):
    check(place, HARSH[case](*sized(place)))


def test_strided_inputs_under_autocast(place):
    with torch.autocast(place.device, torch.bfloat16):
        check(place, [strided(x) for x in sized(place)])


def test_a_nan_key_is_not_swallowed(place):
    w, u, k, v = sized(place)
    k[0, 20, 1] = torch.nan
    y = bi_wkv(w, u, k, v, backend=place.backend)
    assert y[0, :, 1].isnan().all() and y[1].isfinite().all() and y[0, :, 0].isfinite().all()


@pytest.mark.parametrize("kernel", KERNELS, ids=str)
def test_a_million_tokens_at_sampled_positions(kernel):
    torch.manual_seed(0)
    w, u, k, v = arguments(kernel.device, 1, 2**20, 4)
    w[1:3] = torch.tensor([1e-3, 0.5])
    positions = torch.tensor([0, 4097, 2**19, 2**20 - 1], device=kernel.device)
    assert_agrees(
        lambda *xs: bi_wkv(*xs, backend=kernel.backend)[:, positions],
        partial(reference.bi_wkv, positions=positions),
        [w, u, k, v],
        "wukv",
    )


@pytest.mark.parametrize("kernel", KERNELS, ids=str)
@pytest.mark.parametrize("rate", [-1e-2, -1e-5, 1e-5, 1e-2, 1.0])
def test_a_long_input_with_a_gradient_at_every_token(kernel, rate):
    torch.manual_seed(0)
    w, u, k, v = arguments(kernel.device, 1, 2**17 + 5, 3)
    definition = portable.bi_wkv  # in float64; the tests above tie it to the dense formula
    assert_agrees(partial(bi_wkv, backend=kernel.backend), definition, [torch.full_like(w, rate), u, k, v], "wukv")


def test_gradcheck():
    torch.manual_seed(0)
    assert torch.autograd.gradcheck(bi_wkv, [x.double().requires_grad_() for x in arguments("cpu", 1, 5, 2)])


def test_opcheck(place):
    inputs = [x.requires_grad_() for x in arguments(place.device, 1, 9, 3)]
    report = torch.library.opcheck(torch.ops.crwkv_sr.bi_wkv.default, (*inputs, place.backend))
    assert set(report.values()) == {"SUCCESS"}


def test_repeats_are_bit_for_bit(place):
    function, inputs = partial(bi_wkv, backend=place.backend), sized(place)
    y, grads, gy = results(function, inputs)
    torch.testing.assert_close(results(function, inputs, gy)[:2], (y, grads), rtol=0, atol=0)


@pytest.mark.parametrize(("index", "name"), list(enumerate("wukv")))
def test_a_wrong_argument_is_named(index, name):
    inputs = arguments("cpu")
    with pytest.raises(ValueError, match=f"^{name} must have shape"):
        bi_wkv(*inputs[:index], inputs[index][None], *inputs[index + 1 :])
    with pytest.raises(TypeError, match=f"^{name} must be a floating-point"):
        bi_wkv(*inputs[:index], inputs[index].long(), *inputs[index + 1 :])


def test_a_wrong_backend_is_named():
    with pytest.raises(ValueError, match="backend must be one of"):
        bi_wkv(*arguments("cpu"), backend="cuda")
    with pytest.raises(ValueError, match=r"does not take torch\.float64"):
        bi_wkv(*(x.double() for x in arguments("cpu")), backend="numba")


def test_an_empty_batch():
    assert bi_wkv(*arguments("cpu", batch=0)).shape == (0, 150, 20)
