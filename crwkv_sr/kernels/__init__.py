"""Points `crwkv_sr.kernels` at the top-level `kernels/` folder of a checkout. A wheel has the kernels here."""

from pathlib import Path

__path__ = [str(Path(__file__).resolve().parents[2] / "kernels")]
