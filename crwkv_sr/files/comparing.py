"""A result beside its input, enlarged by Lanczos: one picture of both, and a page that shows them under a slider."""

from html import escape
from os import fsencode
from urllib.parse import quote

import numpy as np
import torch

from crwkv_sr.images import encoding
from crwkv_sr.images.picture import Metadata
from crwkv_sr.images.pixels import with_depth
from crwkv_sr.inference.resampling import resized
from crwkv_sr.inference.values import Range, Values, to_network

_PAGE = """<!doctype html><meta charset="utf-8"><title>{title}</title><style>
body {{ margin: 0 1em; font: 16px sans-serif; background: #222; color: #eee }}
main {{ position: relative; max-width: {width}px; aspect-ratio: {width} / {height}; --at: 50% }}
body:has(:checked) main {{ width: {width}px }}
main > * {{ position: absolute; width: 100%; height: 100%; margin: 0; object-fit: cover; object-position: right }}
#before {{ object-position: left; clip-path: inset(0 calc(100% - var(--at)) 0 0); background: #222 }}
main div {{ width: var(--at); border-right: 1px solid white }} main input {{ opacity: 0; cursor: ew-resize }}
</style><p>{title}: Lanczos on the left, the result on the right. <label><input type="checkbox"> full size</label>
<main><img src="{url}" alt="result"><img src="{url}" alt="Lanczos" id="before"><div></div>
<input type="range" step="any" aria-label="divider" oninput="parentNode.style.setProperty('--at', value + '%')"></main>
"""


def side_by_side(pixels: np.ndarray, result: np.ndarray, meta: Metadata, value_range: Range | None) -> bytes:
    """A PNG with the levels that the networks saw, since 12 bits in 16 would look black. Of many bands, the first."""
    has_alpha = pixels.shape[2] % 2 == 0 and not meta.bands
    colours = 3 if result.shape[2] - has_alpha >= 3 else 1
    own = [min(index, pixels.shape[2] - has_alpha - 1) for index in range(colours)]
    pixels, result = pixels[..., own + [-1] * has_alpha], result[..., [*range(colours), *[-1] * has_alpha]]
    pair = np.hstack([resized(pixels, result.shape[:2]), result])
    if pair.dtype != np.uint8:
        before, both = (torch.from_numpy(array[..., :colours]).permute(2, 0, 1) for array in (pixels, pair))
        value_range = value_range or ((0, 65535) if meta.contents("video") else None)
        shown = to_network(both, Values(before, value_range, meta.nodata).levels).nan_to_num().permute(1, 2, 0)
        pair = np.dstack([with_depth(shown.numpy(), 16), with_depth(pair[..., colours:], 16)])
    return encoding.encode(pair, "PNG", encoding.stripped(meta))[0]


def page(title: str, picture: str, height: int, width: int) -> bytes:
    """`picture` names the file from `side_by_side`, in the page's own folder."""
    text = _PAGE.format(title=escape(title), url=quote(fsencode(picture)), height=height, width=width)
    return text.encode(errors="replace")
