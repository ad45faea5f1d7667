"""Imports run one way, and the lower levels stand without BasicSR."""

import ast
import subprocess
import sys
from importlib.util import resolve_name
from pathlib import Path

ROOT = Path(__file__).parents[1]

# A part may import from its own level and those before it. Whatever is not named (cli, commands, bench, demo) is last.
LEVELS = [
    {"errors", "tables", "atomic", "importing", "memory", "signals", "version", "options", "weights"},
    {"config"},
    {"kernels"},
    {"ops"},
    {"layers"},
    {"archs"},
    {"checkpoints"},
    {"images", "inference", "export"},
    {"files"},
    {"data", "losses", "metrics"},
    {"models"},
    {"registration", "repairs"},
    {"training"},
]
NOT_TORCH = "basicsr cv2 lmdb numba numpy PIL pydantic safetensors scipy skimage torchvision tqdm triton yaml"


def level(part):
    return next((index for index, parts in enumerate(LEVELS) if part in parts), len(LEVELS))


def imports():
    """(file, its part of the package, the dotted name that it imports), inside functions too."""
    for path in [*ROOT.glob("crwkv_sr/**/*.py"), *ROOT.glob("kernels/**/*.py")]:
        parts = path.relative_to(ROOT).with_suffix("").parts
        parts = parts if parts[0] == "crwkv_sr" else ("crwkv_sr", *parts)
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                yield from ((path, parts[1], alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                module = resolve_name("." * node.level + (node.module or ""), ".".join(parts[:-1]))
                yield from ((path, parts[1], f"{module}.{alias.name}") for alias in node.names)


def test_imports_run_one_way():
    inner = [(path, part, name) for path, part, name in imports() if name.startswith("crwkv_sr.")]
    assert any(part == "layers" and name.startswith("crwkv_sr.ops") for _, part, name in inner)
    assert [(str(path), name) for path, part, name in inner if level(name.split(".")[1]) > level(part)] == []


def test_nothing_up_to_files_imports_basicsr():
    users = {part for _, part, name in imports() if name.partition(".")[0] == "basicsr"}
    assert "models" in users
    assert [part for part in users if level(part) <= level("files")] == []


def run_without(packages, script, folder):
    """A None in sys.modules makes a package look uninstalled, to `import` and to `find_spec`."""
    prelude = f"import sys; sys.path.insert(0, {str(ROOT)!r}); sys.modules.update(dict.fromkeys({packages.split()}))\n"
    done = subprocess.run([sys.executable, "-c", prelude + script], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done


def test_the_networks_train_with_torch_alone(tmp_path):
    script = """
import torch, crwkv_sr
from crwkv_sr.archs import CRWKV, OmniRWKVSR
for net in CRWKV(dim=16, num_blocks=(1, 1, 1, 1), num_refinement_blocks=0), OmniRWKVSR(embed_dim=16, depths=(1,)):
    torch.save(net.state_dict(), "net.pth")
    net = crwkv_sr.load("net.pth")
    output = net(torch.rand(1, 3, 5, 7))
    output.square().sum().backward()
    print(*output.shape, all(parameter.grad.isfinite().all() for parameter in net.parameters()))
"""
    assert run_without(NOT_TORCH, script, tmp_path).stdout.splitlines() == ["1 3 5 7 True", "1 3 20 28 True"]


def test_importing_and_restoring_do_not_wait_for_the_schema(tmp_path):
    script = "import crwkv_sr.cli, crwkv_sr.files.batch; crwkv_sr.cli.build_parser(); crwkv_sr.load('sr-x2')"
    assert run_without("pydantic", script, tmp_path).stderr == ""


def test_without_basicsr_the_command_line_loads_and_says_what_needs_it(tmp_path):
    script = """
import crwkv_sr.bench.check, crwkv_sr.bench.runner, crwkv_sr.files.batch
from crwkv_sr.cli import main
print(main(["train", "-opt", "omnirwkvsr_small"]), main(["demo"]))
"""
    done = run_without("basicsr torchvision", script, tmp_path)
    assert done.stdout == "2 2\n"
    assert done.stderr.count("BasicSR") >= 2
