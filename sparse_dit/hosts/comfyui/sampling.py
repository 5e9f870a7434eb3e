"""Follows one sampler from start to end: its steps, windows and guidance branches.

A patched model holds only the settings, so it can be cloned, cached and run again. All state belongs to a `_Sampling`,
which lives in the options of one sampler's run.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch import Tensor

from sparse_dit.api.attention import SparseAttention
from sparse_dit.config import SparseConfig
from sparse_dit.hosts.comfyui import skipping
from sparse_dit.hosts.comfyui.families import FAMILIES
from sparse_dit.hosts.comfyui.override import SLOT, Override
from sparse_dit.hosts.comfyui.stages import Stage, read_stage

KEY = "sparse_dit"
Report = Callable[[str], None]


def patched(patcher: Any, config: SparseConfig, report: Report) -> Any:
    """A clone of a `ModelPatcher` that samples under `config`, and tells `report` what each sampler did."""
    model = _uncompiled(patcher.get_model_object("diffusion_model"))
    if (family := FAMILIES.get(type(model).__name__)) is None:
        report(
            f"The model runs as stock, because the node does not know the tokens of {type(model).__name__}. "
            "It knows Wan, HunyuanVideo, LTX, Flux and Qwen-Image."
        )
        return patcher
    config.check_dense_layers(sum(family.layer_counts(model)))
    clone = patcher.clone()
    clone.remove_wrappers_with_key("sampler_sample", KEY)
    clone.add_wrapper_with_key("sampler_sample", KEY, partial(_sample, config, report))
    return clone


def _uncompiled(model: Any) -> Any:
    return getattr(model, "_orig_mod", model)


def _sample(
    config: SparseConfig,
    report: Report,
    executor: Any,
    guider: Any,
    sigmas: Tensor,
    extra_args: dict[str, Any],
    *args: Any,
    **keywords: Any,
) -> Tensor:
    base, options = guider.inner_model, extra_args["model_options"]
    stage = read_stage(sigmas.tolist(), base.model_sampling.percent_to_sigma) if len(sigmas) > 1 else None
    if stage is None:
        report("The model runs as stock, because the sigmas do not fall at every step, from at most 1.")
        return executor(guider, sigmas, extra_args, *args, **keywords)
    refusal = skipping.why_not_skip(executor.class_obj, options) if config.skip_steps else None
    settings = stage.settings(config.replace(skip_steps=0) if refusal else config)
    if config.skip_steps and not settings.skip_steps:
        refusal = refusal or "this part of the schedule has none to spare"
    sampling = _Sampling(SparseAttention(settings), stage, base, _uncompiled(base.diffusion_model))
    if refusal:
        sampling.notes.append(f"The node skipped no step, because {refusal}.")
    with sampling.attention.run():
        output = executor(guider, sigmas, extra_args | {"model_options": sampling.join(options)}, *args, **keywords)
    report(sampling.summary())
    return output


@dataclass(eq=False)
class _Sampling:
    attention: SparseAttention
    stage: Stage
    base: Any
    """ComfyUI's `BaseModel`, around `model`."""
    model: Any
    notes: list[str] = field(default_factory=list)

    def join(self, options: Mapping[str, Any]) -> dict[str, Any]:
        """A copy of the sampler's options, with `predict` among the wrappers."""
        return {
            **options,
            "transformer_options": _wrap(options["transformer_options"], "calc_cond_batch", self.predict),
        }

    def predict(
        self, executor: Any, base: Any, conds: Sequence[Any], noisy: Tensor, timestep: Tensor, options: dict[str, Any]
    ) -> list[Tensor]:
        """One pass: every guidance branch of one window. ComfyUI batches them or not, as free memory allows."""
        if base is not self.base:
            self.note("A second model, or a copy on another device, ran as stock.")
            return executor(base, conds, noisy, timestep, options)
        sigma, inner = timestep.flatten()[0].cpu(), options["transformer_options"]
        self.attention.set_step(self.stage.step_at(float(sigma)), self.stage.total, self.stage.sigmas)
        window = tuple(inner["context_window"].index_list) if "context_window" in inner else ()
        areas = {prompt["uuid"]: tuple(prompt.get("area") or ()) for prompts in conds for prompt in prompts or ()}
        # A node that leaves blocks out, as skip-layer guidance does, makes another transformer of the model.
        transformer = frozenset(inner.get("patches_replace", {}).get("dit", ()))
        apply = partial(self.apply, _Latents(window, areas), transformer)
        options = options | {"transformer_options": _wrap(inner, "apply_model", apply)}
        name = window, transformer, skipping.prompts_in_force(conds, sigma)
        compute = partial(executor, base, conds, noisy, timestep, options)
        return skipping.forecast_clean(self.attention, compute, name, noisy, float(sigma))

    def apply(
        self,
        latents: "_Latents",
        transformer: Hashable,
        executor: Any,
        noisy: Tensor,
        timestep: Tensor,
        c_concat: Tensor | None,
        c_crossattn: Tensor | None,
        control: Any,
        options: dict[str, Any],
        **inputs: Any,
    ) -> Tensor:
        """One call of the model, on a batch of branches."""
        call = partial(executor, noisy, timestep, c_concat, c_crossattn, control, **inputs)
        family = FAMILIES[type(self.model).__name__]
        tokens = family.tokens(self.model, noisy, inputs | {"c_crossattn": c_crossattn})
        if tokens.length in tokens.cross:
            self.note(f"Attention ran as stock, because the video and its prompt both have {tokens.length} tokens.")
            return call(options)
        samples = latents.names(options["uuids"], len(noisy))
        layer_counts = family.layer_counts(self.model)
        override = Override(self.attention, tokens, layer_counts, samples, transformer, options.get(SLOT))
        # The model ignores the keyword. It keeps the compile node from reusing a graph that was built with no override.
        output = call(options | {SLOT: override.attend}, **{KEY: True})
        if not override.calls and not skipping.other_cache(options):
            self.note(
                f"Attention ran as stock, because no call had the {tokens.length} tokens that a grid of "
                f"{' x '.join(map(str, tokens.grid))} and its conditioning make. Another node may have replaced it."
            )
        return output

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def summary(self) -> str:
        stats, first = self.attention.stats(), len(self.stage.before)
        whole = first + self.stage.total + len(self.stage.after)
        lines = [
            f"Steps {first + 1} to {first + self.stage.total} of {whole}",
            f"Passes: {stats.computed_passes} computed, {stats.forecast_passes} forecast",
            f"Attention calls: {stats.sparse_calls} sparse, {stats.dense_calls} dense",
            *(f"- {reason}: {count}" for reason, count in stats.dense_reasons.items()),
        ]
        if stats.sparse_calls:
            lines.append(f"Sparsity: {stats.achieved_sparsity:.2f} in sparse calls, {stats.run_sparsity:.2f} in all")
            lines.append(f"Kernel: {stats.backend}, {stats.method}, {stats.precision}")
        if stats.error is not None:
            lines.append(f"Measured error: {stats.error:.3f}, at worst {stats.worst_error:.3f}")
        return "\n".join([*lines, *self.notes, *stats.notes, *filter(None, [stats.slower])])


@dataclass
class _Latents:
    """Names the latents that a pass's calls denoise. Rows of one name are guidance branches, and share their blocks."""

    window: tuple[int, ...]
    areas: Mapping[Hashable, Hashable]
    """The part of the latents that each prompt covers."""
    seen: list[Hashable] = field(default_factory=list)

    def names(self, prompts: Sequence[Hashable], batch: int) -> list[Hashable]:
        """For a batch that holds the clips of each prompt in turn. A tiling node calls again for each tile."""
        places = [(self.window, self.areas.get(prompt), self.seen.count(prompt)) for prompt in prompts]
        self.seen += prompts
        return [(*place, clip) for place in places for clip in range(batch // len(prompts))]


def _wrap(options: Mapping[str, Any], kind: str, wrapper: Callable[..., Any]) -> dict[str, Any]:
    """A copy of the transformer's options, with one more wrapper, innermost."""
    wrappers = options.get("wrappers", {})
    return {**options, "wrappers": wrappers | {kind: wrappers.get(kind, {}) | {KEY: [wrapper]}}}
