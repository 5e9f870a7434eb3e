"""Our calls beside the peers' on a trained model's inputs, each with its time and its error against exact attention."""

import functools
import importlib
from collections.abc import Iterator
from dataclasses import replace
from importlib import metadata

import torch
from torch import Tensor

from sparse_dit.api.attention import SparseAttention
from sparse_dit.config import SparseConfig
from sparse_dit.core.backend import error_line
from sparse_dit.core.ordering.boxes import box_order
from sparse_dit.runtime.route import resolve
from sparse_dit.runtime.schedule import Schedule
from sparse_dit.text.errors import InputError
from sparse_dit.tools.families.record import Shape
from sparse_dit.tools.kernels.bench import Bench, Row, exact_attention
from sparse_dit.tools.kernels.peer_report import OURS, PREFIX
from sparse_dit.tools.kernels.peers import PEERS, Peer, Setting
from sparse_dit.tools.kernels.runs import run_layer
from sparse_dit.tools.kernels.shapes import Sweep
from sparse_dit.tools.kernels.trained_inputs import Qkv, TrainedInputs, trained_inputs

ERROR_QUERIES = 1024


def peer_rows(shape: Shape, sweep: Sweep, device: torch.device, dtype: torch.dtype) -> Iterator[Row]:
    try:
        inputs = trained_inputs(shape, device, dtype)
    except InputError as refusal:
        yield Row(str(shape), False, f"{PREFIX}all", note=f"cannot run: {refusal}")
        return
    contest = _Contest(Bench(shape, False, sweep, inputs.now), inputs)
    yield from contest.dense_rows()
    for precision in ("native", "8bit"):
        yield from contest.our_rows(precision)
    for peer in PEERS:
        yield from contest.rows_of(peer)


class _Contest:
    def __init__(self, bench: Bench, inputs: TrainedInputs) -> None:
        self.bench, self.inputs = bench, inputs
        self.sparsities = [sparsity for sparsity in bench.sweep.sparsities if sparsity > 0]
        # No peer pins a frame, and the one layer is not one of those that stay dense.
        self.config = SparseConfig(sink_frames=0, dense_layers=0, min_tokens=0, backend=bench.sweep.backend)
        self.schedule = Schedule(self.config, bench.sweep.steps)
        draw = torch.randperm(bench.shape.tokens, generator=torch.Generator().manual_seed(0))
        self.probes = draw[:ERROR_QUERIES].to(bench.device)
        self.exact = exact_attention(inputs.now, self.probes)

    def dense_rows(self) -> Iterator[Row]:
        for row in self.bench.dense_rows:
            error = self._error(self.bench.dense_kernels[row.implementation]())
            yield replace(row, name=f"{PREFIX}dense", dense_error=error)

    def our_rows(self, precision: str) -> Iterator[Row]:
        config = self.config.replace(precision=precision)
        row = Row(str(self.bench.shape), False, OURS, setting="clustered", precision=precision)
        try:
            route = resolve(self.bench.query, config)
            problem = route.dense_reason or route.precision_note
        except ValueError as refusal:
            problem = str(refusal)
        if problem:
            yield replace(row, note=f"cannot run: {problem}")
            return
        row = replace(row, implementation=route.backend.name)
        if precision == "8bit":
            yield self._our_dense(replace(row, setting="dense", sparsity=0.0, achieved_sparsity=0.0), config)
        for sparsity in self.sparsities:
            yield self._our_sparse(replace(row, sparsity=sparsity), config.replace(sparsity=sparsity))

    def _our_dense(self, row: Row, config: SparseConfig) -> Row:
        """A run's first steps, which are dense."""
        steps, layout = range(self.schedule.sparse_steps.start), self.bench.shape.layout
        attention = SparseAttention(config)
        run = functools.partial(run_layer, attention, self.inputs.now, layout, steps, self.bench.sweep.steps, 1)
        return self.bench.timed(replace(row, dense_error=self._error(run())), run, calls_within=len(steps))

    def _our_sparse(self, row: Row, config: SparseConfig) -> Row:
        """The time is the mean over a run's sparse steps, one call in each, so it holds every order and selection.

        Those are made from the earlier inputs. The error is that of a later call, which finds them out of date.
        """
        attention, layout = SparseAttention(config), self.bench.shape.layout
        steps, renewals = self.schedule.sparse_steps, self.schedule.renewals()

        def call(step: int, inputs: Qkv) -> Tensor:
            attention.set_step(step, self.bench.sweep.steps)
            return attention(*inputs, layer=0, grid=layout.grid, video_start=layout.video_start, samples=[0])

        def run(steps: range) -> None:
            with attention.run():
                for step in steps:
                    call(step, self.inputs.earlier if step in renewals else self.inputs.now)

        with attention.run():
            call(steps[0], self.inputs.earlier)
            error = self._error(call(steps[0], self.inputs.now))
        row = replace(row, dense_error=error, achieved_sparsity=attention.stats().run_sparsity)
        # The first order's steps and one renewal reach every kernel that the whole run needs.
        run(steps[: self.schedule.renewal_interval + 1])
        return self.bench.timed(row, functools.partial(run, steps), calls_within=len(steps))

    def rows_of(self, peer: Peer) -> Iterator[Row]:
        versions = [found.version for found in metadata.distributions(name=peer.package)]
        implementation = " ".join([peer.package, *versions[:1]])
        row = Row(str(self.bench.shape), False, PREFIX + peer.name, implementation, precision="8bit")
        try:
            package = importlib.import_module(peer.package)
        except Exception as error:  # noqa: BLE001 (a peer may raise anything, and the others should still run)
            absent = isinstance(error, ModuleNotFoundError) and error.name == peer.package
            yield replace(row, note="not installed" if absent else f"cannot be imported: {error_line(error)}")
            return
        for setting in peer.settings(package, self.sparsities, self.schedule.renewal_interval):
            text = setting.text + (", in boxes" if setting.in_boxes else "")
            case = replace(row, setting=text, sparsity=setting.sparsity)
            try:
                case = self._peer_row(case, setting)
            except Exception as error:  # noqa: BLE001
                case = replace(case, note=f"cannot run: {error_line(error)}")
            yield case

    def _peer_row(self, row: Row, setting: Setting) -> Row:
        inputs, probes = self._in_boxes if setting.in_boxes else (self.inputs, self.probes)
        attend = functools.partial(setting.attend, inputs)
        output = attend()
        if not output.isfinite().all():
            return replace(row, note="its output is not finite, so it was not timed")
        achieved = 0.0 if row.sparsity == 0 else None
        row = replace(row, dense_error=self._error(output, probes), achieved_sparsity=achieved)
        return self.bench.timed(row, attend, calls_within=setting.calls)

    @functools.cached_property
    def _in_boxes(self) -> tuple[TrainedInputs, Tensor]:
        """The inputs, and where the probes have gone. It is not timed: a host can reorder once for all its layers."""
        shape, device = self.bench.shape, self.bench.device
        start, count = shape.layout.video_start, shape.layout.video_tokens
        order = torch.arange(shape.tokens, device=device)
        order[start : start + count] = start + box_order(shape.grid, 0, count, 128, 64, device)
        query, key, value = (tokens.transpose(1, 2)[:, order].transpose(1, 2) for tokens in self.inputs.now)
        return self.inputs._replace(now=(query, key, value)), order.argsort()[self.probes]

    def _error(self, output: Tensor, probes: Tensor | None = None) -> float:
        found = output[0][:, self.probes if probes is None else probes].float()
        return float((found - self.exact).norm() / self.exact.norm())
