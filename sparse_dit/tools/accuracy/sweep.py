"""Making the clips of a sweep. Each result is saved as it comes, and what is already saved is not made again."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from sparse_dit.config import SparseConfig
from sparse_dit.tools.accuracy.comparison import write_comparison
from sparse_dit.tools.accuracy.grid import labels
from sparse_dit.tools.accuracy.layer_errors import measure_layers
from sparse_dit.tools.accuracy.metrics import FrameDistance, compare
from sparse_dit.tools.accuracy.store import Case, Store, config_key
from sparse_dit.tools.measuring.baseline import Baseline, intercept
from sparse_dit.tools.measuring.runner import Runner


@dataclass(frozen=True)
class Sweep:
    store: Store
    cases: Sequence[Case]
    configs: Sequence[SparseConfig]
    lpips: FrameDistance | None = None
    per_layer: bool = False

    def clips(self, config: SparseConfig) -> dict[Case, dict[str, Any]]:
        """The config's saved results, for the cases of this sweep."""
        saved = self.store.entry(config)["clips"]
        return {case: saved[case.key] for case in self.cases if case.key in saved}

    def worst_case(self, config: SparseConfig) -> Case:
        clips = self.clips(config)
        return min(clips, key=lambda case: clips[case]["psnr_db"])

    @property
    def floor(self) -> dict[str, Any] | None:
        return self.store.results["floor"].get(self.cases[0].key)

    def is_finished(self) -> bool:
        return self._has(self.floor) and not any(map(self._has_work, self.configs))

    def run(self, runner: Runner, announce: Callable[[str], None]) -> Iterator[None]:
        """Make whatever is missing, yielding after each sparse clip is saved."""
        results = self.store.results
        announce("warming up")
        for config in filter(self._has_work, self.configs):
            runner.warm_up_sparse(config)
        # A resumed sweep keeps its kernel: another one would make other dense clips.
        results["baseline"] = results["baseline"] or asdict(runner.baseline())
        names = dict(zip(self.configs, labels(self.configs), strict=True))
        with Baseline(**results["baseline"]).use():
            runner.warm_up_dense(decode=True)
            for number, case in enumerate(self.cases, start=1):
                place, asked = f"clip {number} of {len(self.cases)}", runner.asking(**case._asdict())
                missing = [config for config in self.configs if not self._has_clip(config, case)]
                needs_floor = number == 1 and not self._has(self.floor)
                if not missing and not needs_floor:
                    continue
                dense = self.store.dense(case)
                if dense is None:
                    announce(f"{place}: dense")
                    clip, seconds = asked.clip()
                    dense = clip.frames
                    self.store.keep_dense(case, dense, seconds)
                for config in missing:
                    announce(f"{place}: {names[config]}")
                    self._make_sparse(asked, case, config, dense)
                    yield
                if needs_floor:
                    announce(f"{place}: dense against dense, for the floor")
                    self._make_floor(asked, case, dense)
            for config in filter(self._lacks_layers, self.configs):
                announce(f"errors by layer: {names[config]}")
                case = self.worst_case(config)
                self.store.entry(config)["layers"][case.key] = measure_layers(runner.asking(**case._asdict()), config)
                self.store.save()

    def _has(self, figures: dict[str, Any] | None) -> bool:
        return figures is not None and (self.lpips is None or figures["lpips"] is not None)

    def _has_clip(self, config: SparseConfig, case: Case) -> bool:
        return self._has(self.store.entry(config)["clips"].get(case.key))

    def _lacks_layers(self, config: SparseConfig) -> bool:
        return self.per_layer and self.worst_case(config).key not in self.store.entry(config)["layers"]

    def _has_work(self, config: SparseConfig) -> bool:
        return not all(self._has_clip(config, case) for case in self.cases) or self._lacks_layers(config)

    def _make_sparse(self, runner: Runner, case: Case, config: SparseConfig, dense: np.ndarray) -> None:
        with runner.sparse(config) as processor:
            clip, seconds = runner.clip()
        file = write_comparison(self.store.folder / "clips" / f"{case.key}-{config_key(config)}", dense, clip)
        self.store.entry(config)["clips"][case.key] = {
            "seconds": seconds,
            "file": file.relative_to(self.store.folder).as_posix(),
            "stats": processor.stats().to_dict(),
            **compare(dense, clip.frames, self.lpips),
        }
        self.store.save()

    def _make_floor(self, runner: Runner, case: Case, dense: np.ndarray) -> None:
        # A plain rerun repeats bit for bit, which says nothing about how far rounding alone moves a clip.
        with intercept(runner.pipe, lambda call: call.with_keys_reversed()()):
            clip, _ = runner.clip()
        self.store.results["floor"][case.key] = compare(dense, clip.frames, self.lpips)
        self.store.save()
