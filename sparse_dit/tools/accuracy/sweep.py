"""Making the clips of a sweep. Each result is saved as it comes, and what is already saved is not made again."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

from sparse_dit.config import SparseConfig
from sparse_dit.hosts.diffusers.processor import suspended
from sparse_dit.text.errors import InputError
from sparse_dit.tools.accuracy.comparison import comparison_path, write_comparison
from sparse_dit.tools.accuracy.identity import Case, config_key
from sparse_dit.tools.accuracy.layer_errors import measure_layers
from sparse_dit.tools.accuracy.metrics import FrameDistance, audio_psnr, compare
from sparse_dit.tools.accuracy.store import ELSEWHERE, Store
from sparse_dit.tools.measuring.baseline import Baseline, intercept
from sparse_dit.tools.measuring.grid import labels
from sparse_dit.tools.measuring.runner import Runner
from sparse_dit.tools.output.names import set_aside
from sparse_dit.tools.output.video import Clip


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
        return labels(self.configs)

    def is_finished(self) -> bool:
        is_whole = self.store.is_verified and self.store.results["baseline"] is not None and self._has(self.floor)
        return is_whole and not any(map(self._has_work, self.configs))

    def run(self, runners: Mapping[Case, Runner], announce: Callable[[str], None]) -> Iterator[None]:
        """Make whatever is missing, yielding after each sparse clip is saved."""
        first = runners[self.cases[0]]
        with suspended(first.pipe):
            if not self.store.is_verified:
                announce("making one dense clip again, to see that the saved results are this model's")
                self._verify(runners)
            with self._baseline(first).use():
                self.store.results["summary"] = None
                yield from self._make_clips(runners, announce)
                for config in filter(self._lacks_layers, self.configs):
                    announce(f"errors by layer: {self.labels[config]}")
                    case = self.worst_case(config)
                    self.store.entry(config)["layers"][case.key] = measure_layers(runners[case], config)
                    self.store.save()

    def _baseline(self, runner: Runner) -> Baseline:
        # A resumed sweep keeps its kernel: another one would make other dense clips.
        results = self.store.results
        results["baseline"] = results["baseline"] or asdict(runner.baseline())
        return Baseline(**results["baseline"])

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
            dense = self.store.dense_clip(case)
            if dense is None:
                announce(f"{place}: dense")
                dense, seconds = runner.clip()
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
        candidates = {**runners, **self._earlier_runners(runners)}
        case = next(filter(store.can_recognise, candidates), None)
        if case is None:
            store.start_over(f"nothing left in {store.folder} shows its results to be this model's")
            return
        with self._baseline(candidates[case]).use():
            clip, _ = candidates[case].clip()
        if store.recognises(case, clip):
            store.is_verified = True
            # With the time that it first took: this one had no warm-up.
            store.keep_dense(case, clip, store.results["dense"][case.key]["seconds"])
        elif store.may_start_over:
            store.start_over("the model, as it is now loaded and set up, makes another dense clip")
        else:
            raise InputError(
                f"{store.folder} holds another sweep (its dense clip is not the one that the pipeline makes "
                f"now, so the weights, a LoRA or the set-up have changed); {ELSEWHERE}"
            )

    def _earlier_runners(self, runners: Mapping[Case, Runner]) -> dict[Case, Runner]:
        """For the folder's other clips, where a prompt and a seed are all that it takes to make them again."""
        plain = next((runner for case, runner in runners.items() if case.inputs is None), None)
        if plain is None:
            return {}
        earlier = (Case(saved["prompt"], saved["seed"]) for saved in self.store.results["dense"].values())
        # A request with no prompt has embeddings in its place.
        is_embedded = plain.request.prompt is None
        return {
            case: replace(
                plain, request=replace(plain.request, prompt=None if is_embedded else case.prompt, seed=case.seed)
            )
            for case in earlier
        }

    def _has(self, figures: dict[str, Any] | None) -> bool:
        wanted = {"lpips": self.lpips is not None, "audio_psnr_db": self.store.results.get("has_audio")}
        return figures is not None and all(figures.get(name) is not None for name in wanted if wanted[name])

    def _has_clip(self, config: SparseConfig, case: Case) -> bool:
        clip = self.store.entry(config)["clips"].get(case.key)
        is_measured = case.key in self.store.results["dense"] and self._has(clip)
        return is_measured and (self.store.folder / clip["file"]).is_file()

    def _lacks_layers(self, config: SparseConfig) -> bool:
        return self.per_layer and self.worst_case(config).key not in self.store.entry(config)["layers"]

    def _has_work(self, config: SparseConfig) -> bool:
        return not all(self._has_clip(config, case) for case in self.cases) or self._lacks_layers(config)

    def _make_sparse(self, runner: Runner, case: Case, config: SparseConfig, dense: Clip) -> None:
        with runner.sparse(config) as processor:
            clip, seconds = runner.clip()
        file = comparison_path(self.store.folder / "clips" / f"{case.key}-{config_key(config)}", clip)
        if case.key not in self.store.entry(config)["clips"]:
            set_aside(file)
        write_comparison(file, dense.frames, clip)
        self.store.entry(config)["clips"][case.key] = {
            "seconds": seconds,
            "file": file.relative_to(self.store.folder).as_posix(),
            "stats": processor.stats().to_dict(),
            **self._figures(dense, clip),
        }
        self.store.save()

    def _figures(self, dense: Clip, clip: Clip) -> dict[str, Any]:
        figures = compare(dense.frames, clip.frames, self.lpips)
        if dense.audio is not None and clip.audio is not None:
            figures["audio_psnr_db"] = audio_psnr(dense.audio, clip.audio)
        return figures

    def _make_floor(self, runner: Runner, case: Case, dense: Clip) -> None:
        # A plain rerun repeats bit for bit, which says nothing about how far rounding alone moves a clip.
        with intercept(runner.pipe, lambda call: call.with_keys_reversed()()):
            clip, _ = runner.clip()
        self.store.results["floor"][case.key] = self._figures(dense, clip)
        self.store.save()
