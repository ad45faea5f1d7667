import os
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

# Triton reads this when a kernel is defined, so it is set before any test module imports the package.
if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")

if find_spec("basicsr"):
    pytest_plugins = ["runs"]  # its import of crwkv_sr also mends BasicSR before a test module imports that
else:  # Python 3.13 and later
    TRAINING = """ablation adversarial basicsr_routes best docs finetune interruptions optimizers options own_code
        perceptual_metrics replaying restoration_model restormer_options resuming scoring training"""
    collect_ignore = [f"test_{topic}.py" for topic in TRAINING.split()]


@pytest.fixture
def in_float32(monkeypatch):
    """`restore` as on a CPU without fast bfloat16, for tests that compare exactly."""
    monkeypatch.setattr("crwkv_sr.ops.backends.has_fast_bfloat16", lambda: False)


@pytest.fixture(scope="session")
def data_root():
    """The folder of benchmark sets. Skips the test where there is none."""
    root = Path(os.environ.get("CRWKV_SR_DATA") or Path(__file__).parents[1] / "datasets").resolve()
    if not any(path.is_dir() for path in root.glob("*")):
        pytest.skip(f"no data sets in {root}: set CRWKV_SR_DATA (see datasets/README.md)")
    return root
