from functools import partial

import pytest
import torch
from scans import KERNELS, assert_agrees, place, results, strided  # noqa: F401

from crwkv_sr.ops import portable, reference, wkv6

# ruff: noqa: F811 (the fixture)


def arguments(device, batch=2, tokens=70, heads=2, size=16):
    r, k, v, w = torch.randn(4, batch, tokens, heads, size)
    return [x.to(device) for x in (r, k, v, w + torch.linspace(-6, 0, size), torch.randn(heads, size))]


def sized(place):
    return arguments(place.device, 1, 21) if place.interpreted else arguments(place.device)


def check(place, inputs, **options):
    assert_agrees(partial(wkv6, backend=place.backend, **options), partial(reference.wkv6, **options), inputs, "rkvwu")


def test_the_definition_is_the_recurrence():
    torch.manual_seed(0)
    r, k, v, w, u = (x.double() for x in arguments("cpu", 1, 6, 1, 3))
    state, expected = torch.zeros(3, 3).double(), []
    for rt, kt, vt, wt in zip(*(x[0, :, 0] for x in (r, k, v, w)), strict=True):
        expected.append(rt @ (state + torch.outer(u[0] * kt, vt)))
        state = torch.diag(torch.exp(-wt.exp())) @ state + torch.outer(kt, vt)
    torch.testing.assert_close(reference.wkv6(r, k, v, w, u)[0, :, 0], torch.stack(expected))


@pytest.mark.parametrize(
    ("shape", "bidirectional"),
    [
        ((1, 1, 1, 16), False),
        ((2, 43, 3, 16), False),
        ((2, 43, 3, 16), True),
        ((1, 19, 2, 5), True),
        ((1, 100, 2, 32), False),
        ((1, 70, 1, 64), True),
    ],
    ids=str,
)
def test_shapes(place, shape, bidirectional):
    if place.interpreted and shape[1] > 50:
        pytest.skip("too slow for the interpreter")
    check(place, arguments(place.device, *shape), bidirectional=bidirectional)


@pytest.mark.parametrize("bidirectional", [False, True])
def test_a_width_scans_the_transposed_map(place, bidirectional):
    height, width = (3, 7) if place.interpreted else (13, 7)
    order = torch.arange(height * width, device=place.device).view(height, width).T.flatten()

    def transposed(r, k, v, w, u):
        return reference.wkv6(*(x[:, order] for x in (r, k, v, w)), u, bidirectional=bidirectional)[:, order.argsort()]

    function = partial(wkv6, width=width, bidirectional=bidirectional, backend=place.backend)
    assert_agrees(function, transposed, arguments(place.device, 2, height * width), "rkvwu")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_half_precision(place, dtype):
    *maps, u = sized(place)
    check(place, [*(x.to(dtype) for x in maps), u])


@pytest.mark.parametrize(("spread", "centre"), [(0, -20), (1, 1), (30, 0)])
def test_any_decay(place, spread, centre):
    r, k, v, w, u = sized(place)
    check(place, [r, 100 * k, v, spread * torch.randn_like(w) + centre, u])


def test_strided_inputs_under_autocast(place):
    with torch.autocast(place.device, torch.bfloat16):
        check(place, [strided(x) for x in sized(place)])


def test_agrees_with_fla(place):
    naive = pytest.importorskip("fla.ops.rwkv6.recurrent_naive").naive_recurrent_rwkv6

    def fla(r, k, v, w, u):
        return naive(*(x.transpose(1, 2) for x in (r, k, v, -w.exp())), u, scale=1.0)[0].transpose(1, 2)

    assert_agrees(partial(wkv6, backend=place.backend), fla, sized(place), "rkvwu")


@pytest.mark.parametrize("kernel", KERNELS, ids=str)
def test_a_million_tokens_at_sampled_positions(kernel):
    torch.manual_seed(0)
    r, k, v, w, u = arguments(kernel.device, 1, 2**20, 1, 4)
    w += torch.tensor([-12, -6, 0, 0], device=kernel.device)
    positions = torch.tensor([4097, 2**19, 2**20 - 1], device=kernel.device)
    assert_agrees(
        lambda *xs: wkv6(*xs, bidirectional=True, backend=kernel.backend)[:, positions],
        partial(reference.wkv6, bidirectional=True, positions=positions),
        [r, k, v, w, u],
        "rkvwu",
    )


@pytest.mark.parametrize("kernel", KERNELS, ids=str)
def test_a_long_input_with_a_gradient_at_every_token(kernel):
    torch.manual_seed(0)
    definition = partial(portable.wkv6, bidirectional=False, width=256)  # in float64; tied to the dense formula above
    inputs = arguments(kernel.device, 1, 2**16, 1, 4)
    assert_agrees(partial(wkv6, width=256, backend=kernel.backend), definition, inputs, "rkvwu")


def test_gradcheck():
    torch.manual_seed(0)
    inputs = [x.double().requires_grad_() for x in arguments("cpu", 1, 18, 1, 2)]
    assert torch.autograd.gradcheck(partial(wkv6, bidirectional=True), inputs, fast_mode=True)


def test_opcheck(place):
    inputs = [x.requires_grad_() for x in arguments(place.device, 1, 4, 1)]
    report = torch.library.opcheck(torch.ops.crwkv_sr.wkv6.default, (*inputs, False, 2, place.backend))
    assert set(report.values()) == {"SUCCESS"}


def test_repeats_are_bit_for_bit(place):
    function, inputs = partial(wkv6, backend=place.backend), sized(place)
    y, grads, gy = results(function, inputs)
    torch.testing.assert_close(results(function, inputs, gy)[:2], (y, grads), rtol=0, atol=0)


@pytest.mark.parametrize(("index", "name"), list(enumerate("rkvwu")))
def test_a_wrong_shape_is_named(index, name):
    inputs = arguments("cpu")
    with pytest.raises(ValueError, match=f"^{name} must have shape"):
        wkv6(*inputs[:index], inputs[index].flatten(-2), *inputs[index + 1 :])


def test_a_wrong_width_is_named():
    with pytest.raises(ValueError, match=r"^width must divide the 70 tokens"):
        wkv6(*arguments("cpu"), width=8)
