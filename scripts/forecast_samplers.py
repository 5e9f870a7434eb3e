"""How well skipped steps are forecast under diffusers' samplers and kinds of guidance, on the demo model.

Each row is the PSNR in dB, against the run with no step skipped, of the forecast, of holding the last computed output
on the same steps, and of a shorter run of the same cost. The rows include samplers that the processor will not skip
under: `SparseAttention.forecast` knows no sampler, and so lets them be measured.
"""

import argparse
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import diffusers
import torch
from diffusers import guiders
from torch import Tensor

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from sparse_dit import SparseAttention
from sparse_dit.demo import pipeline as demo

SHIFT, GUIDANCE = 5.0, 3.0
_FLOW = {"prediction_type": "flow_prediction", "use_flow_sigmas": True, "flow_shift": SHIFT}
_COGVIDEOX = {
    "prediction_type": "v_prediction",
    "timestep_spacing": "trailing",
    "rescale_betas_zero_snr": True,
    "snr_shift_scale": 1.0,
}
_EULER = partial(diffusers.FlowMatchEulerDiscreteScheduler, shift=SHIFT)
_CFG = partial(guiders.ClassifierFreeGuidance, GUIDANCE)


class NormKeeping(guiders.ClassifierFreeGuidance):
    """As Qwen-Image guides: each position keeps the length that it has under the prompt."""

    def forward(self, pred_cond: Tensor, pred_uncond: Tensor) -> tuple[Tensor]:
        guided = torch.nn.functional.pixel_unshuffle(torch.lerp(pred_uncond, pred_cond, GUIDANCE), demo.PATCH)
        wanted = torch.nn.functional.pixel_unshuffle(pred_cond, demo.PATCH)
        scale = wanted.norm(dim=2, keepdim=True) / guided.norm(dim=2, keepdim=True)
        return (torch.nn.functional.pixel_shuffle(guided * scale, demo.PATCH),)


CASES: dict[str, tuple[Callable[[], Any], Callable[[], Any]]] = {
    "euler": (_EULER, _CFG),
    "unipc": (partial(diffusers.UniPCMultistepScheduler, **_FLOW), _CFG),
    "dpm-solver": (partial(diffusers.DPMSolverMultistepScheduler, **_FLOW), _CFG),
    "cogvideox-ddim": (partial(diffusers.CogVideoXDDIMScheduler, **_COGVIDEOX), _CFG),
    "edm-euler": (diffusers.EDMEulerScheduler, _CFG),
    "stochastic-euler": (partial(_EULER, stochastic_sampling=True), _CFG),
    "lcm": (partial(diffusers.FlowMatchLCMScheduler, shift=SHIFT), _CFG),
    "dpm-solver-sde": (partial(diffusers.DPMSolverMultistepScheduler, algorithm_type="sde-dpmsolver++", **_FLOW), _CFG),
    "cogvideox-dpm": (partial(diffusers.CogVideoXDPMScheduler, **_COGVIDEOX), _CFG),
    "rescale": (_EULER, partial(_CFG, guidance_rescale=0.7)),
    "norm-keeping": (_EULER, partial(NormKeeping, GUIDANCE)),
    "apg": (_EULER, partial(guiders.AdaptiveProjectedGuidance, GUIDANCE, -0.5)),
    "cfg-zero-star": (_EULER, partial(guiders.ClassifierFreeZeroStarGuidance, GUIDANCE)),
    "interval": (_EULER, partial(_CFG, start=0.3, stop=0.7)),
}


class Sampler:
    """A scheduler, driven by a flow's velocity. Its latents are `signal` x the clip + `noise` x the noise."""

    def __init__(self, scheduler: Any, steps: int, device: str) -> None:
        self.scheduler, self.generator, self._last_clean = scheduler, torch.Generator().manual_seed(0), None
        scheduler.set_timesteps(steps, device=device)
        if hasattr(scheduler, "set_begin_index"):
            scheduler.set_begin_index(0)
            self.noise = scheduler.sigmas.cpu()
            self.signal = torch.ones(steps + 1) if hasattr(scheduler, "precondition_inputs") else 1 - self.noise
        else:
            power = torch.cat([scheduler.alphas_cumprod[scheduler.timesteps.cpu()].float(), torch.ones(1)])
            self.signal, self.noise = power.sqrt(), (1 - power).sqrt()
        self.scales, self.sigmas = (self.signal + self.noise).tolist(), self.noise / (self.signal + self.noise)

    def step(self, index: int, latents: Tensor, velocity: Tensor) -> Tensor:
        scheduler, timestep = self.scheduler, self.scheduler.timesteps[index]
        clean = latents / self.scales[index] - self.sigmas[index] * velocity
        if isinstance(scheduler, diffusers.EDMEulerScheduler):
            return scheduler.step(clean, timestep, latents, pred_original_sample=clean)[0]
        if scheduler.config.get("prediction_type") != "v_prediction":
            drawn = {} if isinstance(scheduler, diffusers.UniPCMultistepScheduler) else {"generator": self.generator}
            return scheduler.step(velocity, timestep, latents, **drawn)[0]
        output = self.signal[index] * (clean + velocity) - self.noise[index] * clean
        if isinstance(scheduler, diffusers.CogVideoXDDIMScheduler):
            return scheduler.step(output, timestep, latents)[0]
        before = scheduler.timesteps[index - 1] if index else None
        latents, self._last_clean = scheduler.step(
            output, self._last_clean, timestep, before, latents, generator=self.generator
        )
        return latents


@torch.no_grad()
def sample(pipe: Any, args: argparse.Namespace, case: str, steps: int, skip: int = 0, hold: bool = False) -> Tensor:
    sampler, guider = Sampler(CASES[case][0](), steps, args.device), CASES[case][1]()
    prompts = (Path(__file__).parents[1] / "configs" / "demo-prompts.txt").read_text().splitlines()[: args.clips]
    texts, positions = pipe.encode_prompt(prompts, None), demo.position_channel(*args.size).to(args.device)
    noise = torch.randn(len(prompts), 3, *args.size, generator=torch.Generator().manual_seed(1)).to(args.device)
    latents, attention, computed = noise * sampler.noise[0], SparseAttention(sparsity=0, skip_steps=skip), {}

    def compute(index: int, branch: int) -> Tensor:
        noisy, sigma = latents / sampler.scales[index], sampler.sigmas[index].to(args.device)
        timesteps = (1000 * sigma).expand(len(noisy))
        clean = demo.predict_clean(pipe.transformer, noisy, positions, timesteps, texts[branch])
        computed[branch] = (noisy - clean) / sigma
        return computed[branch]

    with attention.run():
        for index in range(steps):
            attention.set_step(index, steps, sigmas=sampler.sigmas)
            guider.set_state(index, steps, sampler.scheduler.timesteps[index])
            batches = guider.prepare_inputs({"text": texts})
            outputs = [attention.forecast(partial(compute, index, branch), branch) for branch in range(len(batches))]
            outputs = [computed[branch] for branch in range(len(batches))] if hold else outputs
            # With the channels after the frames, a patch's pixels can be gathered by `pixel_unshuffle`.
            velocity = guider.forward(*(output.transpose(1, 2) for output in outputs))[0].transpose(1, 2)
            latents = sampler.step(index, latents, velocity)
    return latents.clamp(-1, 1)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--clips", type=int, choices=range(1, 9), default=8)
    parser.add_argument("--size", type=int, nargs=3, default=[demo.FRAMES, demo.HEIGHT, demo.WIDTH], metavar="N")
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--skip-steps", type=int, default=33)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args()
    diffusers.logging.set_verbosity_error()
    pipe = demo.DemoPipeline.load(torch_dtype=torch.float32 if args.device == "cpu" else torch.float16).to(args.device)
    print(f"{'':18}{'forecast':>10}{'held':>10}{'shorter':>10}")
    for case in args.only:
        run = partial(sample, pipe, args, case)
        full = run(args.steps)
        clips = [run(args.steps, args.skip_steps, hold) for hold in (False, True)]
        errors = [(clip - full).square().flatten(1).mean(1) for clip in (*clips, run(args.steps - args.skip_steps))]
        print(f"{case:18}" + "".join(f"{10 * torch.log10(4 / error).mean():10.1f}" for error in errors), flush=True)
