"""`sparse-dit kernels`: time attention alone, against the fastest dense kernel on the device."""

from __future__ import annotations

import argparse
from pathlib import Path

from sparse_dit.cli.measuring import announce, show
from sparse_dit.config import BLOCK_SIZES, SparseConfig, make_config, parse_block_shape
from sparse_dit.text import parsing
from sparse_dit.text.errors import InputError
from sparse_dit.tools.kernels.shapes import PARTS, PRESETS, Sweep, parse_shape
from sparse_dit.tools.loading.request import Request
from sparse_dit.tools.output.names import claim_free

_SPARSITIES = ("0", "0.3", "0.5", "0.7", "0.85", "0.9")
_FEWER_SPARSITIES = ("0", "0.7", "0.9")
_MASKS = {"full": (False,), "causal": (True,), "both": (False, True)}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    def add_list(flag: str, metavar: str, text: str) -> None:
        parser.add_argument(flag, action="extend", nargs="+", metavar=metavar, help=text)

    add_list("--shape", "SHAPE", f"HEADSxTOKENSxHEAD_DIM or {', '.join(PRESETS)} (default: wan-1.3b; small on a CPU)")
    add_list("--sparsity", "SHARE", f"default: {' '.join(_SPARSITIES)}; on a CPU {' '.join(_FEWER_SPARSITIES)}")
    add_list("--block-shape", "QxK", "such as 128x512, or `all` for the 16 (default: the back end's best)")
    add_list(
        "--parts", "PART", f"of {', '.join(PARTS)} (default: operator, methods, with flex, runs and peers on CUDA)"
    )
    add_list("--config", "NAME", "named configs or files whose whole runs to time (default: default fast turbo)")
    parser.add_argument(
        "--precision", default="native", help="native or 8bit, for all parts but runs and peers (default: native)"
    )
    parser.add_argument("--attention", default="full", help="full, causal or both (default: full)")
    parser.add_argument("--border", action="store_true", help="pin the first frame and the tail, as keys and queries")
    parser.add_argument("--backend", default="auto", help="default: auto")
    parser.add_argument("--device", help="cpu, mps, cuda or npu, or one card as in cuda:1 (default: the first found)")
    parser.add_argument("--dtype", help="bfloat16, float16 or float32 (default: bfloat16; float32 on a CPU)")
    parser.add_argument("--steps", metavar="N", help="average ordering over such a run (default: 50; 20 on a CPU)")
    parser.add_argument("--repeats", metavar="N", default="3", help="samples for each median (default: 3)")
    parser.add_argument("--output", type=Path, metavar="FOLDER", help="default: a new folder under outputs/")


def run(args: argparse.Namespace) -> int:
    """1 if any case differs from masked attention."""
    request = Request(device=args.device, dtype=args.dtype)

    import torch

    from sparse_dit.tools.kernels import report
    from sparse_dit.tools.kernels.bench import Row
    from sparse_dit.tools.kernels.sweep import run_sweep
    from sparse_dit.tools.loading.devices import check_backend, choose_device, default_dtype, make_current
    from sparse_dit.tools.output.environment import environment

    device = choose_device(request.device)
    make_current(device)
    sweep = _sweep(args, device.type)
    check_backend(sweep.backend)
    for config in sweep.configs:
        check_backend(make_config(config).backend)
    dtype = request.dtype or default_dtype(device)
    folder = args.output.expanduser() if args.output else claim_free(Path("outputs/kernels"), Path.mkdir)
    folder.mkdir(parents=True, exist_ok=True)
    record = environment(device)
    used = "torch", *{"cuda": ("triton", "cudnn"), "cpu": ("llvmlite",)}.get(device.type, ("torch-npu",))
    versions = ", ".join(f"{name} {record['versions'][name]}" for name in used if record["versions"].get(name))
    name = record["device_name"] + (f" ({record['cpu_threads']} threads)" if device.type == "cpu" else "")
    heading = f"{name}, {versions}, {dtype}; ordering averaged over a {sweep.steps}-step run"
    conditions = {"device": name, "versions": versions, "dtype": dtype, "steps": sweep.steps, "border": sweep.border}

    rows: list[Row] = []
    for row in run_sweep(sweep, device, getattr(torch, dtype)):
        if not rows:
            report.keep_earlier_files(folder)
        rows.append(row)
        report.save_figures(folder, rows, heading, conditions)
        result = row.note if row.latency_ms is None else f"{row.latency_ms:.3f} ms"
        announce(f"{row.shape} {row.name}{'' if row.sparsity is None else f' at {row.sparsity}'}: {result}")
    report.save_plot(folder, rows, heading)
    report.save_stage_plot(folder, rows, heading)
    report.save_peer_plot(folder / "peers.png", rows, heading)
    show(f"{heading}\n\n{report.table(rows)}\n\nThe table, a CSV and a plot are in {folder}")
    return int(any(row.wrong for row in rows))


def _sweep(args: argparse.Namespace, device_type: str) -> Sweep:
    small = device_type in ("cpu", "mps")
    default_parts = [
        "operator",
        "methods",
        *{"cuda": ["flex", "runs", "peers"], "npu": ["runs"], "cpu": ["tiles"]}.get(device_type, []),
    ]
    configs = tuple(dict.fromkeys(args.config or ("default", "fast", "turbo")))
    sparsities = args.sparsity or (_FEWER_SPARSITIES if small else _SPARSITIES)
    block_shapes: list[tuple[int, int] | None] = []
    for text in args.block_shape or [None]:
        every = [(rows, columns) for rows in BLOCK_SIZES for columns in BLOCK_SIZES]
        block_shapes += every if str(text).lower() == "all" else [parse_block_shape(text)]
    causal = _MASKS[parsing.parse_choice("--attention", args.attention, list(_MASKS))]
    parts = tuple(
        parsing.parse_choice("--parts", part, PARTS)
        for part in args.parts or (["runs"] if args.config else default_parts)
    )
    if args.parts and "peers" in parts and all(causal):
        raise InputError("the peers are compared on full attention only; leave out --attention causal")
    return Sweep(
        shapes=tuple(dict.fromkeys(map(parse_shape, args.shape or ["small" if small else "wan-1.3b"]))),
        block_shapes=tuple(dict.fromkeys(block_shapes)),
        sparsities=tuple(SparseConfig().replace(sparsity=text).sparsity for text in sparsities),
        causal=causal,
        parts=parts,
        border=args.border,
        backend=SparseConfig(backend=args.backend).backend,
        steps=parsing.parse_at_least("--steps", args.steps or (20 if small else 50), 2),
        repeats=parsing.parse_at_least("--repeats", args.repeats, 1),
        precision=SparseConfig(precision=args.precision).precision,
        configs=configs,
    )
