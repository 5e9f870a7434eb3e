"""Measures the choices of docs/serving.md. Needs torchao, and a GPU that has FP8.

`speed` times the recipe on blocks of Wan-14B at 720p, with random weights and a random LoRA, and checks its output.
`fidelity` gives what FP8 linear layers cost the demo model. `decode` times Wan's VAE in float32 and in bf16.
"""

import argparse
import copy
import functools
import itertools
import statistics
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from diffusers import AutoencoderKLWan, WanTransformer3DModel
from torch import Tensor

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from sparse_dit import SparseAttnProcessor
from sparse_dit.config import make_config
from sparse_dit.demo.pipeline import DemoPipeline
from sparse_dit.text.errors import InputError
from sparse_dit.text.files import write_atomic
from sparse_dit.tools.loading.devices import choose_device
from sparse_dit.tools.loading.random_weights import BLUEPRINTS
from sparse_dit.tools.measuring.stacks import compiled_graphs
from sparse_dit.tools.measuring.timing import clock, measure, peak_memory
from sparse_dit.tools.output.environment import describe, environment
from sparse_dit.tools.output.names import set_aside
from sparse_dit.tools.output.tables import csv_text

Row = dict[str, Any]
FP8_LAYERS = {"none": None, "feed-forward": "ffn", "all": ""}
"""The part of each block whose linear layers are quantised."""
TRANSFORMER = {**BLUEPRINTS["wan-14b"].transformer.config, "num_layers": 3}
LATENTS = {"480p": (1, 16, 21, 60, 104), "720p": (1, 16, 21, 90, 160)}
LORA_RANK, TIMED_STEPS = 64, 10
DEMO_CALL = {"num_inference_steps": 20, "guidance_scale": 3.0}
PROMPTS = Path(__file__).resolve().parents[1] / "configs" / "demo-prompts.txt"


def with_fp8(transformer: Any, layers: str) -> Any:
    """A copy, with a scale for each row of the weights and for each token."""
    from torchao.quantization import Float8DynamicActivationFloat8WeightConfig, PerRow, quantize_

    transformer = copy.deepcopy(transformer)
    if (part := FP8_LAYERS[layers]) is not None:
        fp8 = Float8DynamicActivationFloat8WeightConfig(granularity=PerRow(), set_inductor_config=False)
        for block in transformer.blocks:
            quantize_(block.get_submodule(part), fp8)
    return transformer


def relative_error(found: Tensor, expected: Tensor) -> float:
    return float((found.float() - expected.float()).norm() / expected.float().norm())


def random_model(device: torch.device) -> tuple[Any, tuple[Tensor, Tensor, Tensor]]:
    """A transformer with a LoRA, and its inputs. These are such that a wrong attention would show in the output."""
    from peft import LoraConfig

    with device:
        model = WanTransformer3DModel(**TRANSFORMER).eval()
        layers = ["to_q", "to_k", "to_v", "to_out.0", "net.0.proj", "net.2"]
        model.add_adapter(LoraConfig(r=LORA_RANK, lora_alpha=LORA_RANK, target_modules=layers, init_lora_weights=False))
        smooth = torch.nn.functional.interpolate(torch.randn(1, 16, 4, 6, 8), LATENTS["720p"][2:], mode="trilinear")
        latents, timestep = smooth / smooth.std() + 0.5 * torch.randn_like(smooth), torch.tensor([500.0])
        text = torch.randn(1, 512, model.config.text_dim)
    for block in model.blocks:
        # The gates of self-attention and of the feed-forward layers start near 0, and the heads nearly flat.
        block.scale_shift_table[:, 2::3] = 1
        block.attn1.norm_q.weight.fill_(2)
    for name, parameter in model.named_parameters():
        # As `from_pretrained` loads it.
        if not set(name.split(".")) & set(model._keep_in_fp32_modules):
            parameter.data = parameter.data.bfloat16()
    return model, (latents.bfloat16(), timestep, text.bfloat16())


def speed_rows(device: torch.device, config: str) -> Iterator[Row]:
    """Each error is against the eager model with its LoRA unfused. `fullgraph` makes a graph break an error."""
    model, inputs = random_model(device)

    def run(transformer: Any, processor: SparseAttnProcessor | None, steps: range) -> Tensor:
        for step in steps:
            if processor is not None:
                processor.set_step(step, TIMED_STEPS)
            output = transformer(*inputs).sample
        return output

    expected = run(model, None, range(1))
    model.fuse_lora()
    model.unload_lora()
    stock_s = None
    for name, fp8 in [("stock", "none"), *((config, fp8) for fp8 in FP8_LAYERS)]:
        torch.compiler.reset()
        transformer, graphs = with_fp8(model, fp8), compiled_graphs()
        transformer.compile_repeated_blocks(fullgraph=True)
        processor, steps, warm_up = None, range(2), range(1)
        if name != "stock":
            processor = SparseAttnProcessor(config, dense_layers=0)
            processor.attach(transformer)
            steps, warm_up = range(TIMED_STEPS), range(processor.config.sparse_steps(TIMED_STEPS).start + 1)
        run(transformer, processor, warm_up)
        with peak_memory(device) as memory:
            start = clock(device)
            output = run(transformer, processor, steps)
            pass_s = (clock(device) - start) / len(steps)
        stock_s = stock_s or pass_s
        yield {
            "attention": name,
            "fp8_layers": fp8,
            "block_ms": 1000 * pass_s / len(model.blocks),
            "speedup": stock_s / pass_s,
            "block_weights_mb": weight_bytes(transformer.blocks[0]) / 1e6,
            "activations_mb": (memory.peak_bytes - memory.start_bytes) / 1e6,
            "error": relative_error(output, expected),
            "run_sparsity": processor.stats().run_sparsity if processor else 0.0,
            "graphs": compiled_graphs() - graphs,
        }


def weight_bytes(block: torch.nn.Module) -> int:
    """A quantised weight reports its former dtype, and keeps its bytes in `qdata`."""
    return sum(getattr(weight, "qdata", weight).nbytes for weight in block.parameters())


def fidelity_rows(load: Callable[[torch.dtype], Any], sample: Callable[..., Tensor], config: str) -> Iterator[Row]:
    """PSNR against float32 and dense attention. torchao's row scales need bf16, whose own rounding is the first row.

    `sample(transformer, processor)` gives a batch of clips in [-1, 1].
    """
    expected, model = sample(load(torch.float32), None), load(torch.bfloat16)
    for name, fp8 in itertools.product(("stock", config), FP8_LAYERS):
        transformer, processor = with_fp8(model, fp8), None
        if name != "stock":
            processor = SparseAttnProcessor(config, dense_layers=0, min_tokens=0)
            processor.attach(transformer)
        errors = (sample(transformer, processor) - expected).square().flatten(1).mean(1)
        scores = (10 * torch.log10(4 / errors)).tolist()
        yield {"attention": name, "fp8_layers": fp8, "psnr_db": statistics.mean(scores), "worst_psnr_db": min(scores)}


def demo_fidelity_rows(device: torch.device, config: str) -> Iterator[Row]:
    pipe, prompts = DemoPipeline.load(), PROMPTS.read_text().splitlines()
    pipe.set_progress_bar_config(disable=True)

    def sample(transformer: Any, processor: SparseAttnProcessor | None) -> Tensor:
        def begin_step(_: Any, finished: int, *__: Any) -> dict[str, Tensor]:
            if processor is not None and finished + 1 < steps:
                processor.set_step(finished + 1, steps)
            return {}

        pipe.transformer, steps = transformer, int(DEMO_CALL["num_inference_steps"])
        generators = [torch.Generator().manual_seed(seed) for seed in range(len(prompts))]
        begin_step(pipe, -1)
        options: dict[str, Any] = {"output_type": "latent", "callback_on_step_end": begin_step, **DEMO_CALL}
        return pipe(prompts, generator=generators, **options).frames.clamp(-1, 1)

    return fidelity_rows(lambda dtype: DemoPipeline.load(torch_dtype=dtype).transformer.to(device), sample, config)


def decode_rows(device: torch.device, config: str) -> Iterator[Row]:
    """Random weights show speed and memory. What bf16 costs a picture needs the published ones."""
    with device:
        vae = AutoencoderKLWan(**BLUEPRINTS["wan-14b"].vae.config).eval()
    float32_s = None
    for dtype in ("float32", "bfloat16"):
        decode = vae.type(getattr(torch, dtype)).decode
        latents = torch.randn(LATENTS["480p"], device=device, dtype=vae.dtype)
        # It decodes one latent frame at a time, and the first three have all the shapes that there are.
        decode(latents[:, :, :3])
        with peak_memory(device) as memory:
            seconds = measure(functools.partial(decode, latents), device, warmup=0, repeats=1).median_s
        float32_s = float32_s or seconds
        figures = {"seconds": seconds, "speedup": float32_s / seconds, "peak_mb": memory.peak_bytes / 1e6}
        yield {"size": "480p", "dtype": dtype, **figures}


PARTS = {"speed": speed_rows, "fidelity": demo_fidelity_rows, "decode": decode_rows}


@torch.no_grad()
def write_part(part: str, config: str, device: torch.device, folder: Path) -> None:
    import torchao

    torch.manual_seed(0)
    conditions = f"{describe(environment(device))}, torchao {torchao.__version__}"
    path, rows = folder / f"serving-{part}.csv", []
    folder.mkdir(parents=True, exist_ok=True)
    set_aside(path)
    for row in PARTS[part](device, config):
        rows.append({**row, "conditions": conditions})
        write_atomic(path, csv_text(rows))
        cells = (f"{key} {value:.4g}" if isinstance(value, float) else f"{key} {value}" for key, value in row.items())
        print(", ".join(cells), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=list(PARTS))
    parser.add_argument("--config", default="fast", help="a named config or a file that skips no step (default: fast)")
    parser.add_argument("--output", type=Path, default=Path("outputs"), metavar="FOLDER", help="default: outputs")
    args = parser.parse_args()
    try:
        if make_config(args.config).skip_steps:
            raise InputError(f"{args.config} skips steps, which takes a whole model; use `sparse-dit latency` for it")
        device = choose_device(None)
        if device.type != "cuda" or torch.cuda.get_device_capability(device) < (8, 9):
            raise InputError("this needs an NVIDIA GPU that has FP8: Ada, Hopper or later")
    except (ValueError, OSError) as error:
        parser.exit(2, f"error: {error}\n")
    write_part(args.part, args.config, device, args.output)


if __name__ == "__main__":
    main()
