"""The Triton kernels compile for four GPUs, none of which need be present."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")


@pytest.mark.parametrize("target", ["sm_80", "sm_89", "sm_90", "gfx942"])
def test_no_spills_and_no_tf32(target):
    program = [sys.executable, Path(__file__).with_name("compile_kernels.py"), target]
    output = subprocess.check_output(program, env=os.environ | {"TRITON_INTERPRET": "0"}, text=True)
    kernels = [json.loads(line) for line in output.splitlines()]
    assert len({kernel["name"] for kernel in kernels}) == 9
    assert [kernel for kernel in kernels if kernel["spilled"] or kernel["tf32"]] == []
