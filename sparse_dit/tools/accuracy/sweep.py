"""Making the clips of a sweep. Each result is saved as it comes, and what is already saved is not made again."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from sparse_dit.config import SparseConfig
from sparse_dit.hosts.diffusers.processor import suspended
from sparse_dit.text.errors import InputError
from sparse_dit.tools.accuracy.comparison import write_comparison
from sparse_dit.tools.accuracy.grid import labels
from sparse_dit.tools.accuracy.identity import Case, config_key
from sparse_dit.tools.accuracy.layer_errors import measure_layers
from sparse_dit.tools.accuracy.metrics import FrameDistance, compare
from sparse_dit.tools.accuracy.store import ELSEWHERE, Store
from sparse_dit.tools.measuring.baseline import Baseline, intercept
from sparse_dit.tools.measuring.runner import Runner


@dataclass(frozen=True)
class Sweep:
    store: Store
    cases: Sequence[Case]
    configs: Mapping[SparseConfig, str | None]
    """Each with the name that the user gave it, if any."""
    lpips: FrameDistance | None = None
    per_layer: bool = False

    def clips(self, config: SparseConfig) -> dict[Case, dict[str, Any]]:
        """The config's saved results, for the cases of this sweep."""
        saved = self.store.entry(config)["clips"]
        timed = self.store.results["dense"]
        return {case: saved[case.key] for case in self.cases if case.key in saved and case.key in timed}

    def worst_case(self, config: SparseConfig) -> Case:
        clips = self.clips(config)
        return min(clips, key=lambda case: clips[case]["psnr_db"])

    @property
    def floor(self) -> dict[str, Any] | None:
        return self.store.results["floor"].get(self.cases[0].key)

    @property
    def labels(self) -> dict[SparseConfig, str]:
        by_settings = zip(self.configs.items(), labels(list(self.configs)), strict=True)
        return {config: name or label for (config, name), label in by_settings}

    def is_finished(self) -> bool:
        is_whole = self.store.is_verified and self.store.results["baseline"] is not None and self._has(self.floor)
        return is_whole and not any(map(self._has_work, self.configs))

    def run(self, runners: Mapping[Case, Runner], announce: Callable[[str], None]) -> Iterator[None]:
        """Make whatever is missing, yielding after each sparse clip is saved."""
        results, first = self.store.results, runners[self.cases[0]]
        with suspended(first.pipe):
            # A resumed sweep keeps its kernel: another one would make other dense clips.
            results["baseline"] = results["baseline"] or asdict(first.baseline())
            with Baseline(**results["baseline"]).use():
                if not self.store.is_verified:
                    announce("making one dense clip again, to see that the saved results are this model's")
                    self._verify(runners)
                results["summary"] = None
                yield from self._make_clips(runners, announce)
                for config in filter(self._lacks_layers, self.configs):
                    announce(f"errors by layer: {self.labels[config]}")
                    case = self.worst_case(config)
                    self.store.entry(config)["layers"][case.key] = measure_layers(runners[case], config)
                    self.store.save()

    def _make_clips(self, runners: Mapping[Case, Runner], announce: Callable[[str], None]) -> Iterator[None]:
        warm_sizes = set()
        for number, case in enumerate(self.cases, start=1):
            place, runner = f"clip {number} of {len(self.cases)}", runners[case]
            missing = [config for config in self.configs if not self._has_clip(config, case)]
            needs_floor = number == 1 and not self._has(self.floor)
            if not missing and not needs_floor:
                continue
            # Pictures of other proportions give other sizes, and each size compiles or loads kernels of its own.
            if runner.size not in warm_sizes:
                warm_sizes.add(runner.size)
                announce("warming up")
                for config in filter(self._has_work, self.configs):
                    runner.warm_up_sparse(config)
                runner.warm_up_dense(decode=True)
            dense = self.store.dense(case)
            if dense is None:
                announce(f"{place}: dense")
                clip, seconds = runner.clip()
                dense = clip.frames
                self.store.keep_dense(case, dense, seconds)
            for config in missing:
                announce(f"{place}: {self.labels[config]}")
                self._make_sparse(runner, case, config, dense)
                yield
            if needs_floor:
                announce(f"{place}: dense against dense, for the floor")
                self._make_floor(runner, case, dense)

    def _verify(self, runners: Mapping[Case, Runner]) -> None:
        store = self.store
        for case in self.cases:
            if (saved := store.dense(case)) is not None:
                if not np.array_equal(runners[case].clip()[0].frames, saved):
                    raise InputError(
                        f"{store.folder} holds another sweep (its dense clip is not the one that the pipeline makes "
                        f"now, so the weights, a LoRA or the set-up have changed); {ELSEWHERE}"
                    )
                store.is_verified = True
                return
        raise InputError(
            f"{store.folder} holds results, and no dense clip of these prompts that could show them to be this "
            f"model's; keep one of its prompts, or {ELSEWHERE}"
        )

    def _has(self, figures: dict[str, Any] | None) -> bool:
        return figures is not None and (self.lpips is None or figures["lpips"] is not None)

    def _has_clip(self, config: SparseConfig, case: Case) -> bool:
        return case.key in self.store.results["dense"] and self._has(self.store.entry(config)["clips"].get(case.key))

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
