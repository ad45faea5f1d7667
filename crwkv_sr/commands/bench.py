"""Measure speed and memory beside the peers, or check the kernels against float64."""

import argparse
from pathlib import Path

from crwkv_sr.bench import CPU_GROUPS, GPU_GROUPS, GROUPS, PEER_SLOTS
from crwkv_sr.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--check", action="store_true", help="compare every backend at hand with float64; time nothing")
    parser.add_argument("--device", help="cpu, cuda or cuda:N (default: a GPU if there is one; --check takes both)")
    parser.add_argument(
        "--dtype",
        choices=("float32", "bfloat16", "float16"),
        help="for ours and the peers (default: float32, and the main rows again in bfloat16 where the device has it)",
    )
    parser.add_argument("--avx2", action="store_true", help="hold a newer x86 CPU to AVX2, for ours and the peers")
    parser.add_argument("--threads", type=int, help="CPU threads, for ours and the peers (default: torch's choice)")
    parser.add_argument(
        "--only",
        nargs="+",
        choices=GROUPS,
        metavar="GROUP",
        help=f"groups of rows, from {', '.join(GROUPS)} "
        f"(default: the first {len(CPU_GROUPS)} on a CPU, and all but the last two on a GPU)",
    )
    parser.add_argument(
        "--peer",
        action="append",
        default=[],
        metavar="SLOT=MODULE:FUNCTION",
        help=f"a further peer for one of {', '.join(PEER_SLOTS)}: a function with that operator's signature, "
        "or one that returns a network (x4 for sr); may be repeated",
    )
    parser.add_argument("--no-peers", action="store_true", help="leave out the built-in peers")
    parser.add_argument("--quick", action="store_true", help="small inputs and few repeats, to try a set-up")
    parser.add_argument("--timeout", type=float, default=900, metavar="S", help="seconds for one row (default: 900)")
    parser.add_argument(
        "-o",
        "--output",
        type=Path,
        default=Path("results/bench"),
        metavar="DIR",
        help="folder for the JSON file and the plot (default: results/bench)",
    )


def run(args: argparse.Namespace) -> int:
    import torch

    from crwkv_sr.bench import check, peers, runner
    from crwkv_sr.bench.rows import Settings

    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    name = args.device or (gpus[0] if gpus else "cpu")
    if (name := "cuda:0" if name == "cuda" else name) not in ["cpu", *gpus]:
        raise InputError(f"--device {args.device}: this machine has {', '.join(['cpu', *gpus])}")
    if args.threads is not None and args.threads < 1:
        raise InputError(f"--threads must be at least 1, not {args.threads}")
    if not 0 < args.timeout <= 86400:
        raise InputError(f"--timeout must be above 0 and at most 86400 seconds, not {args.timeout:g}")
    device = torch.device(name)
    if args.avx2 and (args.check or name != "cpu" or not torch.backends.cpu.get_cpu_capability().startswith("AVX")):
        raise InputError("--avx2 is for timings on an x86 CPU that has it")
    if args.check:
        also_cpu = [torch.device("cpu")] if gpus and not args.device else []
        return 0 if check.check([device, *also_cpu], args.quick) else 1

    dtype, threads = getattr(torch, args.dtype or "float32"), args.threads or torch.get_num_threads()
    settings = Settings(device, dtype, threads, args.quick, args.timeout)
    rivals = [*(() if args.no_peers else peers.BUILT_IN), *map(peers.named_peer, args.peer)]
    groups = [group for group in GROUPS if group in (args.only or (GPU_GROUPS if settings.on_gpu else CPU_GROUPS))]
    return 0 if runner.run(settings, groups, rivals, args.output, chosen=bool(args.dtype), avx2=args.avx2) else 1
