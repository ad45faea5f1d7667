import numpy as np
import pytest
import torch
from scipy.ndimage import gaussian_filter
from skimage.metrics import peak_signal_noise_ratio

from crwkv_sr.errors import InputError
from crwkv_sr.losses import FFTLoss, LineLoss, PSNRLoss
from crwkv_sr.metrics import calculate_ssim_3d

A, B = torch.rand(2, 2, 3, 12, 10, generator=torch.Generator().manual_seed(0))


def test_psnr_loss_is_minus_the_mean_psnr():
    scores = [peak_signal_noise_ratio(a.numpy(), b.numpy(), data_range=1) for a, b in zip(A, B, strict=True)]
    assert PSNRLoss(loss_weight=2)(A, B).item() == pytest.approx(-2 * np.mean(scores), abs=1e-4)
    assert PSNRLoss(toY=True)(A, A + 0.1).item() == pytest.approx(20 * np.log10(0.1 * 219 / 255), abs=1e-4)


@pytest.mark.parametrize("ink", [0.1, -0.1])
@pytest.mark.parametrize("slope", [0, 0.3, 1])
def test_line_loss_weighs_an_error_on_a_line_and_no_other(ink, slope):
    target, steps = torch.full((1, 3, 40, 40), 0.5), torch.arange(40)
    on_line = torch.zeros(40, 40, dtype=torch.bool)
    on_line[(slope * steps).long().clamp(max=30) + 5, steps] = True
    target[..., on_line] += ink
    for pixel, weight in (on_line & (steps == 15), 8), (on_line.roll(1, 0) & (steps == 15), 1):
        pred = target + 0.3 * pixel
        gain = LineLoss(emphasis=7, eps=0)(pred, target) - PSNRLoss(eps=0)(pred, target)
        assert 10 ** (gain.item() / 10) == pytest.approx(weight, rel=1e-3)


def test_line_loss_takes_no_edge_speck_or_grain_for_a_line():
    edge, speck = torch.zeros(2, 1, 1, 40, 40)
    edge[..., 20:], speck[..., 20, 20] = 1, 1
    grain = torch.rand(1, 1, 40, 40, generator=torch.Generator().manual_seed(0))
    lines = LineLoss().lines
    assert lines(edge).max() == lines(speck).max() == 0
    assert lines(grain).mean() < 0.03


def test_fft_loss_compares_spectra():
    difference = np.fft.rfft2(A.numpy()) - np.fft.rfft2(B.numpy())
    expected = np.abs([difference.real, difference.imag]).mean()
    assert FFTLoss(loss_weight=0.05)(A, B).item() == pytest.approx(0.05 * expected, rel=1e-5)
    assert FFTLoss(norm="ortho")(A, B).item() == pytest.approx(expected / 120**0.5, rel=1e-5)


@pytest.mark.parametrize("loss", [PSNRLoss, FFTLoss])
def test_losses_survive_half_precision_and_a_perfect_prediction(loss):
    pred = A.bfloat16().requires_grad_()
    loss()(pred, pred.detach().float()).backward()
    assert torch.equal(pred.grad, torch.zeros_like(pred))
    with pytest.raises(InputError, match="reduction"):
        loss(reduction="none")


@pytest.mark.parametrize("channels", [1, 3])
def test_ssim_3d_is_ssim_over_a_volume(channels):
    rng = np.random.default_rng(0)
    x = rng.integers(0, 200, (24, 20, channels)).astype(float)
    y = x + rng.integers(0, 56, x.shape)

    def mean(z):
        return gaussian_filter(z, 1.5, mode="nearest", radius=5)

    mx, my = mean(x), mean(y)
    brightness = (2 * mx * my + 2.55**2) / (mx**2 + my**2 + 2.55**2)
    structure = (2 * (mean(x * y) - mx * my) + 7.65**2) / (mean(x * x) - mx**2 + mean(y * y) - my**2 + 7.65**2)
    expected = pytest.approx(np.mean(brightness * structure), abs=1e-9)
    assert calculate_ssim_3d(x.astype(np.uint8), y.astype(np.uint8)) == expected
    framed = [np.pad(z.transpose(2, 0, 1), ((0, 0), (2, 2), (2, 2))) for z in (x, y)]
    assert calculate_ssim_3d(*framed, crop_border=2, input_order="CHW") == expected
