"""`crwkv_sr.load`: our checkpoints, those in the layout of CRWKV's authors, and bad files."""

import os

import pytest
import torch
from safetensors.torch import save_file
from torch.nn import functional as F

import crwkv_sr
from crwkv_sr.archs import OmniRWKVSR
from crwkv_sr.errors import InputError
from crwkv_sr.ops import reference


def tiny():
    return OmniRWKVSR(upscale=2, embed_dim=16, depths=(1,), bicubic_base=True)


LAYOUTS = {
    "bare": lambda state: state,
    "params": lambda state: {"params": state},
    "EMA first": lambda state: {"params": tiny().state_dict(), "params_ema": state},
    "wrapped": lambda state: {f"module._orig_mod.{key}": tensor for key, tensor in state.items()},
}


@pytest.mark.parametrize("layout", [*LAYOUTS, "safetensors"])
def test_every_layout_gives_the_saved_network(layout, tmp_path):
    net, image = tiny(), torch.rand(1, 3, 6, 7)
    path = tmp_path / ("net.safetensors" if layout == "safetensors" else "net.pth")
    if layout == "safetensors":
        save_file(net.state_dict(), path)
    else:
        torch.save(LAYOUTS[layout](net.state_dict()), path)
    loaded = crwkv_sr.load(path)
    assert not loaded.training and torch.equal(loaded(image), net(image))


class Trap:
    def __init__(self, folder):
        self.folder = str(folder)

    def __reduce__(self):
        return os.mkdir, (self.folder,)


def changed(key, tensor):
    return {k: v for k, v in (tiny().state_dict() | {key: tensor}).items() if v is not None}


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (lambda folder: {"params": Trap(folder / "ran")}, "holds code"),
        (lambda folder: torch.nn.Conv2d(1, 1, 1).state_dict(), "not the weights of a CRWKV"),
        (lambda folder: {"iter": 3}, "no network weights"),
        (lambda folder: changed("stem.bias", None), "lack stem.bias"),
        (lambda folder: changed("stem.bias", torch.zeros(3)), "size mismatch for stem.bias"),
        (lambda folder: changed("switches.newer=True", torch.empty(0)), "unknown tensor, switches.newer"),
        (lambda folder: changed("stem.bias", torch.full((16,), torch.nan)), "NaN"),
    ],
)
def test_a_bad_checkpoint_gets_one_line(content, cause, tmp_path):
    torch.save(content(tmp_path), tmp_path / "bad.pth")
    with pytest.raises(InputError, match=rf"\A.*bad\.pth: .*{cause}.*\Z"):
        crwkv_sr.load(tmp_path / "bad.pth")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("suffix", [".pth", ".safetensors"])
def test_a_file_cut_short_gets_one_line(suffix, tmp_path):
    path = tmp_path / f"cut{suffix}"
    (torch.save if suffix == ".pth" else save_file)(tiny().state_dict(), path)
    path.write_bytes(path.read_bytes()[:5000])
    with pytest.raises(InputError, match="corrupt"):
        crwkv_sr.load(path)


def test_an_unknown_name_lists_the_bundled_ones():
    with pytest.raises(InputError, match=r"sr-x2, sr-x3, sr-x4, .*denoise"):
        crwkv_sr.load("sr-x5")


def test_a_checkpoint_trained_on_normalised_images_takes_plain_ones(tmp_path):
    net, image = tiny(), torch.rand(1, 3, 6, 7)
    torch.save({"params": net.state_dict(), "normalisation": {"mean": [0.5], "std": [0.25]}}, tmp_path / "net.pth")
    torch.testing.assert_close(crwkv_sr.load(tmp_path / "net.pth")(image), net((image - 0.5) / 0.25) * 0.25 + 0.5)


def test_a_network_is_put_on_the_device_asked_for():
    best = "cuda" if torch.cuda.is_available() else "cpu"
    assert next(crwkv_sr.load("photo-x2", device=None).parameters()).device.type == best
    assert next(crwkv_sr.load("photo-x2").parameters()).is_cpu


@pytest.mark.parametrize("device", ["gpu", "cuda:99", "meta"])
def test_a_device_that_cannot_be_used_gets_one_line(device):
    with pytest.raises(InputError, match=f"^cannot use the device {device}: .*$"):
        crwkv_sr.load("photo-x2", device=device)


class AuthorsNetwork:
    """CRWKV with one block to a stage, from its equations. Each weight is drawn when it is first named."""

    SOURCES = [(0, -1), (0, -1), (0, 1), (0, 1)] * 2 + [(0, -2), (0, 2)] * 2 + [(-1, -1), (1, 1)] * 2

    def __init__(self):
        self.state = {}

    def weight(self, key, *shape):
        matrix = key.endswith("weight") and len(shape) > 1
        self.state[key] = torch.randn(shape) / torch.Size(shape[1:]).numel() ** 0.5 if matrix else torch.rand(shape)
        return self.state[key].double()

    def conv(self, key, x, outputs, size=3, bias=True):
        kernel = self.weight(f"{key}.weight", outputs, x.shape[1], size, size)
        return F.conv2d(x, kernel, self.weight(f"{key}.bias", outputs) if bias else None, padding="same")

    def linear(self, key, x, outputs):
        return x @ self.weight(f"{key}.weight", outputs, x.shape[-1]).T

    def norm(self, key, x):
        c = x.shape[-1]
        return F.layer_norm(x, (c,), self.weight(f"{key}.weight", c), self.weight(f"{key}.bias", c))

    def mixed(self, key, x):
        bands = zip(F.pad(x, (0, 0, 2, 2, 2, 2)).chunk(16, -1), self.SOURCES, strict=True)
        shifted = torch.cat([band.roll((-dy, -dx), (1, 2)) for band, (dy, dx) in bands], -1)[:, 2:-2, 2:-2]
        mu = self.weight(key, 1, 1, x.shape[-1])
        return mu * x + (1 - mu) * shifted

    def crm(self, key, x):
        c, tokens = x.shape[-1], x.shape[1] * x.shape[2]
        k, v, r = (
            self.linear(f"{key}.{name}", self.mixed(f"{key}.spatial_mix_{name[0]}", x), c)
            for name in ("key", "value", "receptance")
        )
        w, u = (self.weight(f"{key}.spatial_{name}", c) / tokens for name in ("decay", "first"))
        y = reference.bi_wkv(w, u, k.flatten(1, 2), v.flatten(1, 2)).view(x.shape)
        return self.linear(f"{key}.output", r.sigmoid() * y, c)

    def fmix(self, key, x):
        spectrum = torch.fft.rfft2(x.permute(0, 3, 1, 2), norm="ortho")
        parts = self.conv(f"{key}.weighted", torch.cat([spectrum.real, spectrum.imag], 1), 2 * x.shape[-1], 1, False)
        filtered = torch.fft.irfft2(torch.complex(*F.leaky_relu(parts, 0.1).chunk(2, 1)), x.shape[1:3], norm="ortho")
        return self.norm(f"{key}.ln", F.gelu(x) * filtered.permute(0, 2, 3, 1))

    def block(self, stage, x):
        key, x, c = f"{stage}.0", x.permute(0, 2, 3, 1), x.shape[1]
        spatial = self.fmix if stage == "latent" else self.crm
        x = x + self.weight(f"{key}.gamma1", c) * spatial(f"{key}.att", self.norm(f"{key}.ln1", x))
        z = self.norm(f"{key}.ln2", x)
        hidden = self.linear(f"{key}.ffn.key", self.mixed(f"{key}.ffn.spatial_mix_k", z), 4 * c).relu().square()
        gate = self.linear(f"{key}.ffn.receptance", self.mixed(f"{key}.ffn.spatial_mix_r", z), c).sigmoid()
        return (x + self.weight(f"{key}.gamma2", c) * gate * self.linear(f"{key}.ffn.value", hidden, c)).permute(
            0, 3, 1, 2
        )

    def __call__(self, image):
        x, skips = self.conv("patch_embed", image, 16), []
        for level in (1, 2, 3):
            skips.append(x := self.block(f"encoder_level{level}", x))
            x = F.pixel_unshuffle(self.conv(f"down{level}_{level + 1}.body.0", x, x.shape[1] // 2, bias=False), 2)
        x = self.block("latent", x)
        for level in (3, 2, 1):
            x = F.pixel_shuffle(self.conv(f"up{level + 1}_{level}.body.0", x, 2 * x.shape[1], bias=False), 2)
            x = torch.cat([x, skips.pop()], 1)
            x = self.conv(f"reduce_chan_level{level}", x, x.shape[1] // 2, 1) if level > 1 else x
            x = self.block(f"decoder_level{level}", x)
        return image + self.conv("output", self.block("refinement", x), 3)


def test_the_authors_layout_gives_their_networks_output(tmp_path):
    torch.manual_seed(0)
    theirs, image = AuthorsNetwork(), torch.rand(1, 3, 32, 32)
    expected = theirs(image.double())
    torch.save({"params": theirs.state}, tmp_path / "net_g.pth")
    assert reference.relative_error(crwkv_sr.load(tmp_path / "net_g.pth")(image), expected) < 1e-5
