"""Points `crwkv_sr.options` at the top-level `options/` folder of a checkout. A wheel has the recipes here."""

from pathlib import Path

__path__ = [str(Path(__file__).resolve().parents[2] / "options")]
