"""Alpha is only resized, and the colours that it hides are kept out of the networks' sight. Pixels are [H, W, C]."""

import torch
from torch import Tensor

from crwkv_sr.inference.mirroring import SIGNED, mirrored
from crwkv_sr.inference.resampling import Size, bicubic, resized

_FAINT = 1 / 64  # of the highest alpha; editors leave arbitrary colours under less
_ROWS = 256


def _faint(alpha: Tensor, size: Size) -> float:
    """The alpha up to which a pixel counts as hidden. Only resizing spreads a faint one into its neighbours."""
    return 0 if alpha.shape == size else float(alpha.max()) * _FAINT


def visible_colours(pixels: Tensor, size: Size) -> Tensor:
    """The colour channels, the visible ones mirrored over the hidden, so that these do not bleed into an edge."""
    alpha = pixels[..., -1].float()
    hidden = alpha <= _faint(alpha, size)
    if hidden.all() or not hidden.any():
        return pixels[..., :-1]
    return mirrored(pixels[..., :-1].permute(2, 0, 1), hidden).permute(1, 2, 0)


def add_alpha(result: Tensor, pixels: Tensor) -> None:
    """Fill in the last channel of `result`, and put back the colours that it still hides: a mask may be undone."""
    size, alpha = (result.shape[0], result.shape[1]), pixels[..., -1].float()
    result[..., -1:] = resized(pixels[..., -1:], size, bicubic)
    if result.is_floating_point():
        result[..., -1].clamp_(0, 1)
    if alpha.min() > (faint := _faint(alpha, size)):
        return
    rows, columns = (
        ((2 * torch.arange(new, device=alpha.device) + 1) * old) // (2 * new)
        for new, old in zip(size, alpha.shape, strict=True)
    )
    was_faint, kind = (alpha > 0) & (alpha <= faint), SIGNED.get(result.dtype, result.dtype)
    for lines, sources in zip(result.split(_ROWS), rows.split(_ROWS), strict=True):
        now, colours = lines[..., -1].float(), lines.view(kind)[..., :-1]
        hidden = (now == 0) | (was_faint[sources][:, columns] & (now <= faint))
        colours.copy_(torch.where(hidden[..., None], pixels.view(kind)[sources][:, columns, :-1], colours))
