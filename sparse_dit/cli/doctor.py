"""`sparse-dit doctor`: check each back end against masked attention, and time it against dense."""

from __future__ import annotations

import argparse
import json
import textwrap
from typing import Any

from sparse_dit.config import BACKENDS, parse_block_shape
from sparse_dit.text import parsing
from sparse_dit.tools.loading.request import Request
from sparse_dit.tools.output.tables import text_table

_NAMES = tuple(name for name in BACKENDS if name != "auto")
_TIMED = ("kernel", "pooled", "clustered")
_ACCELERATOR_SHAPE = 12, 32_760
"""Heads and tokens of Wan2.1-1.3B at 480p. A smaller call would time only the launches."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the report as JSON, to paste into a bug report")
    parser.add_argument("--device", help="cpu, mps, cuda or npu, or one card as in npu:1 (default: the first found)")
    only = f"only these, which must then work: {', '.join(_NAMES)}"
    parser.add_argument("--backend", action="extend", nargs="+", default=[], metavar="NAME", help=only)
    parser.add_argument("--dtype", help="bfloat16, float16 or float32 (default: bfloat16; float32 on a CPU)")
    parser.add_argument("--tokens", metavar="N", help="8192 or more (default: 32760; 8269 on a CPU or a Mac)")
    parser.add_argument("--heads", metavar="N", help="heads to time (default: 12; 2 on a CPU or a Mac)")
    parser.add_argument("--head-dim", metavar="N", default="128", help="your model's head size (default: 128)")
    parser.add_argument("--block-shape", metavar="QxK", help="such as 128x512 (default: each back end's best)")


def run(args: argparse.Namespace) -> int:
    """1 if a back end is wrong or raises, or if a named one is unavailable."""
    named = [parsing.parse_choice("--backend", name, _NAMES) for name in args.backend]
    request = Request(device=args.device, dtype=args.dtype)
    block_shape = parse_block_shape(args.block_shape)

    import torch

    from sparse_dit.backends.verification import DEFAULT_TOKENS, MIN_TOKENS
    from sparse_dit.tools.doctor.checks import Workload, diagnose
    from sparse_dit.tools.loading.devices import choose_device, make_current

    device = choose_device(request.device)
    make_current(device)
    heads, tokens = (2, DEFAULT_TOKENS) if device.type in ("cpu", "mps") else _ACCELERATOR_SHAPE
    workload = Workload(
        device,
        tokens=parsing.parse_at_least(
            "--tokens", args.tokens or tokens, MIN_TOKENS, "a shorter call can hide an ignored selection"
        ),
        heads=parsing.parse_at_least("--heads", args.heads or heads, 1, "there must be something to time"),
        head_dim=parsing.parse_at_least("--head-dim", args.head_dim, 8, "no model has smaller heads"),
        dtype=getattr(torch, request.dtype) if request.dtype else None,
        block_shape=block_shape,
    )
    report = diagnose(workload, named)
    print(json.dumps(report, indent=2, allow_nan=False) if args.json else _as_text(report))
    return 0 if report["passed"] else 1


def _as_text(report: dict[str, Any]) -> str:
    record, workload, findings = report["environment"], report["workload"], report["backends"]
    chip = f" ({record['chip']})" if record.get("chip") else ""
    versions = ", ".join(f"{name} {version}" for name, version in record["versions"].items() if version)
    lines = [f"{record['device']}: {record['device_name']}{chip}, {record['platform']}", versions, ""]

    rows = [["back end", "state", "dtype", "blocks", "output error", "LSE error", *_TIMED]]
    lines += [text_table(rows + [_row(finding) for finding in findings]), ""]
    dense = {(f["dtype"], f["dense_kernel"], f["latency_ms"]["dense"]): None for f in findings if f["latency_ms"]}
    if dense:
        lines.append(
            "Speed-ups over dense for {heads} heads x {tokens:,} tokens x {head_dim}, at sparsity {sparsity}. "
            "Each method's is over the sparse calls of a guided {steps}-step run.".format(**workload)
        )
    lines += [f"Dense {dtype}: {latency_ms:.1f} ms ({kernel})" for dtype, kernel, latency_ms in dense]

    reasons = [f"{finding['backend']}: {finding['reason']}" for finding in findings if finding["reason"]]
    if report["auto"]:
        reasons.append("; ".join([f"auto chooses {report['auto']['backend'] or 'nothing'}", *report["auto"]["notes"]]))
    wrap = textwrap.TextWrapper(120, subsequent_indent="    ", break_long_words=False, break_on_hyphens=False)
    lines += [""] * bool(dense and reasons) + [wrap.fill(reason) for reason in reasons]
    verdict = "Passed." if report["passed"] else "FAILED. Run again with --json for a report to paste into a bug."
    return "\n".join([*lines, "", verdict])


def _row(finding: dict[str, Any]) -> list[str]:
    times = finding["latency_ms"]
    return [
        finding["backend"],
        finding["state"],
        finding["dtype"] or "-",
        "{}x{}".format(*finding["block_shape"]) if finding["block_shape"] else "-",
        *("-" if finding[name] is None else f"{finding[name]:.1e}" for name in ("output_error", "lse_error")),
        *(f"{times['dense'] / times[name]:.2f}x" if name in times else "-" for name in _TIMED),
    ]
