"""One contract for every operator on both backends of kernels. Without a GPU, Triton's run in its interpreter."""

import pkgutil
from dataclasses import replace
from importlib import import_module

import pytest
import torch
from crwkv_sr.kernels.cpu.runtime import launch as numba_launch
from crwkv_sr.kernels.cpu.steps import project_scan
from scans import DEVICES, needs_triton

from crwkv_sr.bench.check import operator_trial, sizes_at
from crwkv_sr.ops import fused
from crwkv_sr.ops.backends import has_fast_bfloat16
from crwkv_sr.ops.operator import OPERATORS
from crwkv_sr.ops.reference import relative_error
from crwkv_sr.ops.trial import MAP

PLACES = {"numba": torch.device("cpu"), "triton": torch.device(DEVICES[-1])}
FUSED = [name for name in OPERATORS if hasattr(fused, name)]  # the scans have files of their own
SMALL = {**sizes_at(16), "B": 2, "H": 2, "W": 3, "T": 6, "K": 3}
# Between them: one pixel, ragged and whole tiles, a kernel larger than the map, and every width of matrix panel.
SIZES = [
    {**sizes_at(16), "B": 1, "H": 1, "W": 1, "D": 16},
    {**sizes_at(48), "B": 2, "H": 11, "W": 21, "D": 64, "K": 5},
    {**sizes_at(32), "B": 3, "H": 24, "W": 16, "D": 112},
    {**sizes_at(80), "B": 1, "H": 3, "W": 70, "D": 32, "K": 1},
    {**sizes_at(16), "B": 1, "H": 17, "W": 5, "D": 64, "K": 13},
]
ABSENT = {"numba": {"fold_many"}, "triton": {"conv", "enlarge", "fold"}}
ON_NUMBA = [name for name in FUSED if name not in ABSENT["numba"]]
each_operator = pytest.mark.parametrize("name", OPERATORS)
each_differentiable = pytest.mark.parametrize("name", [name for name in ON_NUMBA if OPERATORS[name].differentiable])
each_fused = pytest.mark.parametrize("name", ON_NUMBA)
each_on_triton = pytest.mark.parametrize("name", [name for name in FUSED if name not in ABSENT["triton"]])
each_backend = pytest.mark.parametrize("backend", ["numba", pytest.param("triton", marks=needs_triton)])


@pytest.fixture(autouse=True)
def fresh_memory_is_nan(monkeypatch):
    """So that an output left unwritten, or scratch memory read before it is set, cannot pass by luck."""
    monkeypatch.setattr(numba_launch, "_scratch", lambda threads, floats: torch.empty(threads, floats + -floats % 16))
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)


def trial(name, backend, sizes, dtype=torch.float32, switch=False):
    return operator_trial(OPERATORS[name], backend, PLACES[backend], sizes, dtype, switch)


def arguments(name, backend="numba", sizes=SMALL, dtype=torch.float32):
    torch.manual_seed(0)
    case = trial(name, backend, sizes, dtype)
    given = case.operator.example({**MAP, **sizes}, *case.flags).arguments
    tensors = [x.detach().to(case.device, kind) for x, kind in zip(given, case.dtypes, strict=False)]
    return [x.requires_grad_(case.gradients) for x in tensors], [*given[len(tensors) :], backend]


@each_backend
def test_a_backend_has_one_module_for_each_operator(backend):
    package = import_module({"numba": "crwkv_sr.kernels.cpu", "triton": "crwkv_sr.kernels.gpu"}[backend])
    assert {module.name for module in pkgutil.iter_modules(package.__path__) if not module.ispkg} == set(OPERATORS)


@each_fused
@pytest.mark.parametrize("sizes", SIZES, ids=lambda sizes: "x".join(str(sizes[axis]) for axis in "BHWCDK"))
def test_numba_matches_the_definition(name, sizes):
    output, gradients = trial(name, "numba", sizes, switch=sizes["B"] == 2).errors()
    assert output < 1e-5 and gradients < 1e-5


@pytest.mark.parametrize("name", ["conv", "crm", "vrsm", "channel_mix"])
@pytest.mark.parametrize("sizes", SIZES, ids=lambda sizes: "x".join(str(sizes[axis]) for axis in "BHWCDK"))
def test_numba_in_bfloat16(name, sizes):
    error, _ = replace(trial(name, "numba", sizes, torch.bfloat16), gradients=False).errors()
    assert (1e-5 < error < 5e-3) if has_fast_bfloat16() else error < 1e-5


@pytest.mark.parametrize(("C", "D", "K"), [(3, 48, 3), (32, 3, 3), (5, 21, 1), (1, 1, 5)])
def test_numba_convolves_any_channels(C, D, K):
    assert max(trial("conv", "numba", {"B": 2, "H": 9, "W": 13, "C": C, "D": D, "K": K}).errors()) < 1e-5
    assert max(trial("join", "numba", {"B": 2, "H": 3, "W": 5, "C": D}).errors()) < 1e-5


@pytest.mark.parametrize(("H", "W", "N"), [(24, 30, 16), (300, 3, 32), (2, 400, 16), (9, 40, 8)])
def test_numba_carries_states_from_run_to_run(H, W, N, monkeypatch):
    monkeypatch.setattr(project_scan, "LONGEST_RUN", project_scan.SHORTEST_RUN)
    monkeypatch.setattr(project_scan, "LONGEST_HALF_RUN", project_scan.SHORTEST_RUN)
    sizes = {**sizes_at(32), "B": 2, "H": H, "W": W, "G": 32 // N, "N": N, "K": 3}
    assert max(trial("vrsm", "numba", sizes).errors()) < 1e-5
    assert replace(trial("vrsm", "numba", sizes, torch.bfloat16), gradients=False).errors()[0] < 5e-3


@pytest.mark.parametrize("name", ["crm", "vrsm", "channel_mix"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_broken_image_does_not_reach_the_others_of_its_batch(name, dtype):
    (x, *others), options = arguments(name, sizes={**SIZES[1], "B": 3}, dtype=dtype)
    with torch.no_grad():
        before = OPERATORS[name].forward(x, *others, *options)
        x[1] = torch.nan
        assert torch.equal(OPERATORS[name].forward(x, *others, *options)[::2], before[::2])


@needs_triton
@each_on_triton
@pytest.mark.parametrize(
    ("sizes", "switch"),
    [(SIZES[0], False), ({**sizes_at(144), "B": 2, "H": 4, "W": 9, "D": 80, "K": 5}, True)],
    ids=["one pixel", "several blocks"],
)
def test_triton_matches_the_definition(name, sizes, switch):
    output, gradients = trial(name, "triton", sizes, switch=switch).errors()
    assert output < 1e-5 and gradients < 2e-5


@needs_triton
@pytest.mark.parametrize("name", ["crm", "fmix", "vrsm", "channel_mix"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_triton_in_half_precision_with_every_tile(name, dtype, monkeypatch):
    from crwkv_sr.kernels.gpu.runtime import launch

    monkeypatch.setattr(launch, "MOST_TILES", 2 if dtype == torch.bfloat16 else 1)
    case = trial(name, "triton", {**sizes_at(48), "B": 1, "H": 3, "W": 45, "K": 3}, dtype, switch=name == "crm")
    assert all(error < limit / 2 for error, limit in zip(case.errors(), case.tolerances, strict=True))


@needs_triton
@pytest.mark.parametrize(("name", "width"), [("crm", 80), ("channel_mix", 112), ("crm", 192), ("channel_mix", 256)])
def test_triton_with_rows_in_any_pieces(name, width):
    """Two unequal pieces and three; some products in the kernels and some torch's; all of them torch's."""
    case = trial(name, "triton", {**sizes_at(width), "B": 1, "H": 3, "W": 5, "D": 48}, torch.float16, switch=True)
    assert all(error < limit / 2 for error, limit in zip(case.errors(), case.tolerances, strict=True))


@needs_triton
@pytest.mark.parametrize(
    ("capability", "width", "stages"),
    [(90, 96, [3]), (90, 192, [3]), (None, 96, [2]), (None, 192, []), (89, 176, []), (90, 256, []), (75, 48, [])],
)
def test_a_tile_takes_the_stages_that_fit_its_card_or_gives_way_to_torch(capability, width, stages, monkeypatch):
    from crwkv_sr.kernels.gpu.runtime import card, tiles

    monkeypatch.setattr(card, "_capability", lambda device: capability)
    found = tiles.matrix_tiles("channel mix", torch.empty(1, width, dtype=torch.bfloat16), 4 * width)
    assert [tile["num_stages"] for tile in found] == stages


@needs_triton
def test_taps_for_another_width_are_refused():
    tensors, (_, dtype, backend) = arguments("channel_mix", "triton")
    with pytest.raises(ValueError, match="16 channels takes as many taps, not 3"):
        fused.channel_mix.forward(*tensors, "abc", dtype, backend)


@needs_triton
@each_on_triton
def test_programs_that_sum_over_several_tiles(name, monkeypatch):
    from crwkv_sr.kernels.gpu.runtime import tiles
    from crwkv_sr.kernels.gpu.steps import correlate, products

    monkeypatch.setattr(tiles, "_SUMMING_PROGRAMS", 2)
    monkeypatch.setattr(products, "_LEAST_TOKENS", 16)
    monkeypatch.setattr(correlate, "_BAND", 3)
    monkeypatch.setitem(correlate._TILE, "WIDE", 8)
    assert max(trial(name, "triton", {**sizes_at(16), "B": 1, "H": 5, "W": 28, "K": 3}).errors()) < 2e-5


@each_backend
@each_operator
def test_fakes_match_the_kernels(name, backend):
    """In bfloat16, where types differ most. The kernels run once each way: opcheck would run them a dozen times."""
    if name in ABSENT[backend]:
        assert not OPERATORS[name].kernels(backend).supports(SMALL)
        return
    operator, (tensors, options) = OPERATORS[name], arguments(name, backend, dtype=torch.bfloat16)

    def results(tensors):
        with torch.no_grad():
            if operator.differentiable:
                y, *kept = found = operator.keeping(*tensors, *options)
                found += operator.backward(tensors, kept, torch.ones_like(y), [True] * len(tensors), *options)
            else:
                found = [operator.forward(*tensors, *options)]
        return found, [(x.shape, x.dtype, x.is_contiguous()) for x in found]

    real, described = results(tensors)
    with torch._subclasses.FakeTensorMode() as mode:
        assert results([mode.from_tensor(x) for x in tensors])[1] == described
    storages = [x.untyped_storage().data_ptr() for x in (*real, *tensors)]
    assert len(set(storages)) == len(storages)


@each_fused
def test_opcheck(name):
    tensors, options = arguments(name)
    torch.library.opcheck(OPERATORS[name].forward, (*tensors, *options))


@each_fused
def test_strides_and_keeping_do_not_change_the_result(name):
    tensors, options = arguments(name, sizes=SIZES[1])
    strided = [(x.mT.contiguous().mT if x.dim() > 1 else x).detach() for x in tensors]
    assert torch.equal(*(OPERATORS[name].forward(*xs, *options) for xs in (tensors, strided)))


@each_fused
def test_shapes_that_do_not_fit_are_refused_by_name(name):
    operator, (tensors, options) = OPERATORS[name], arguments(name)
    with pytest.raises(ValueError, match=f"^({'|'.join(operator.signature.names[1:3])}) must have shape"):
        operator.forward(tensors[0], tensors[1][1:], *tensors[2:], *options)


@each_backend
def test_a_width_that_a_backend_lacks_is_refused(backend):
    tensors, options = arguments("channel_mix", backend, {**SMALL, "D": 24})
    with pytest.raises(ValueError, match=f"'{backend}' has no channel_mix"):
        fused.channel_mix.forward(*tensors, *options)


def test_tensors_on_two_devices_are_refused():
    (x, gain, bias), options = arguments("layer_norm")
    with pytest.raises(ValueError, match=r"one device, not on \['cpu', 'meta'\]"):
        fused.layer_norm._run(x, gain.to("meta"), bias, *options)


def test_heads_that_do_not_fill_the_width_are_refused():
    tensors, options = arguments("vrsm", sizes=SIZES[1])
    tensors[8] = tensors[12] = tensors[8][1:]
    with pytest.raises(ValueError, match="2 heads of 16 do not make 48"):
        fused.vrsm.forward(*tensors, *options)


@each_differentiable
def test_a_second_backward_pass_adds_the_same_gradients(name):
    """Parameters' gradients are views of one tensor, and kernels work in place: neither may show."""
    tensors, options = arguments(name, sizes=SIZES[1])
    loss = OPERATORS[name].forward(*tensors, *options).square().sum()
    loss.backward(retain_graph=True)
    once = [x.grad.clone() for x in tensors]
    loss.backward()
    assert all(torch.equal(x.grad, 2 * first) for x, first in zip(tensors, once, strict=True))


@each_backend
def test_layer_norm_copes_with_a_large_mean(backend):
    (x, gain, bias), _ = arguments("layer_norm", backend)
    expected = torch.nn.functional.layer_norm((x + 100).double(), [16], gain.double(), bias.double())
    assert relative_error(fused.layer_norm.forward(x + 100, gain, bias, backend), expected) < 1e-4


@pytest.mark.parametrize("width", [1, 2, 5, 6])
def test_the_inverse_fft_is_given_no_imaginary_part_that_it_must_ignore(width, monkeypatch):
    from crwkv_sr.kernels.fourier import image_of

    from crwkv_sr.layers.frequency_mix import image

    parts, given, irfft = torch.randn(1, 3, width // 2 + 1, 4), [], torch.fft.irfft
    expected = torch.fft.irfft2(torch.complex(*parts.chunk(2, -1)), (3, width), (1, 2), norm="ortho")
    monkeypatch.setattr(torch.fft, "irfft", lambda x, **options: given.append(x) or irfft(x, **options))
    for inverse in image, image_of:
        torch.testing.assert_close(inverse(parts, width), expected)
        real = [frequency for frequency in range(width // 2 + 1) if not given[-1].imag[:, :, frequency].any()]
        assert real == ([0] if width % 2 else [0, width // 2])
