"""`compare`: what `sparse-dit accuracy` does, on a pipeline that the user has built."""

from __future__ import annotations

import hashlib
import logging
import os
from collections.abc import Iterable, Mapping
from dataclasses import fields, is_dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from sparse_dit.config import ConfigSource, SparseConfig, make_config
from sparse_dit.hosts.diffusers.processor import SparseAttnProcessor
from sparse_dit.text import parsing
from sparse_dit.text.errors import InputError
from sparse_dit.tools.accuracy.conclusion import Table, conclude, parse_min_psnr
from sparse_dit.tools.accuracy.identity import Case, machine_conditions
from sparse_dit.tools.accuracy.metrics import load_lpips
from sparse_dit.tools.accuracy.store import open_store
from sparse_dit.tools.accuracy.summary import save_clip_rows
from sparse_dit.tools.accuracy.sweep import Sweep
from sparse_dit.tools.loading.arguments import call_arguments, check_argument, parameters_of
from sparse_dit.tools.loading.pictures import load_image
from sparse_dit.tools.loading.prompts import is_prompt_file, names_a_file, read_prompts
from sparse_dit.tools.loading.request import Request
from sparse_dit.tools.measuring.runner import Runner
from sparse_dit.tools.output.digests import digest
from sparse_dit.tools.output.environment import environment
from sparse_dit.tools.output.names import claim_free

logger = logging.getLogger("sparse_dit")

Prompts = str | os.PathLike[str] | Iterable[str | os.PathLike[str] | Mapping[str, Any]]
Config = ConfigSource | Mapping[str, Any]


def compare(
    pipe: Any,
    prompts: Prompts,
    configs: Config | Iterable[Config] = ("default", "fast"),
    output: str | os.PathLike[str] | None = None,
    *,
    seeds: int | Iterable[int] = 0,
    min_psnr: float | None = None,
    per_layer: bool = False,
    lpips: bool = False,
    **arguments: Any,
) -> Table:
    """Compare each config's clips with dense ones from the same seeds, and write a report.

    Args:
        pipe: A diffusers pipeline, with whatever LoRAs, quantisation, cache or compilation it has.
        prompts: A prompt, the path of a prompt file, or a list of those. An entry of the list may be a dict of its
            `prompt`, its `seed`, and arguments of the pipeline for that clip alone, such as `image`.
        configs: Names such as "fast", paths of YAML files, `SparseConfig`s, or dicts of settings.
        output: The folder for the report, and to resume from. By default, a new one under outputs/.
        seeds: Each prompt with no seed of its own is made with each of these.
        min_psnr: In dB. The fastest config whose worst clip reaches it, in picture and sound, is saved as best.yaml.
        per_layer: Also find the layers and steps that lose the most.
        lpips: Also measure LPIPS. Needs the lpips extra.
        **arguments: Go to the pipeline, as in `num_frames=81`.

    Returns:
        A list of one dict for each config, which prints as a table. Its `report` is the path of the HTML page, and
        its `best` the config that `min_psnr` chose, or None.
    """
    if not hasattr(pipe, "register_modules"):
        raise InputError(f"compare takes a diffusers pipeline that is not a modular one, got {type(pipe).__name__}")
    named, floor = _named_configs(configs), parse_min_psnr("min_psnr", min_psnr)
    for config in named:
        # Raises now for a model, a back end or a layer number that cannot be served.
        with SparseAttnProcessor(config).attached(pipe):
            pass
    for name in arguments.keys() & {"prompt", "seed"}:
        raise InputError(f"compare takes no {name}; give it under {name}s")
    runners = dict(_cases(pipe, _rows(prompts), [seeds] if isinstance(seeds, (int, str)) else list(seeds), arguments))
    if not runners:
        raise InputError("there is nothing to make; give at least one prompt and one seed")
    distance, machine = load_lpips() if lpips else None, environment(pipe._execution_device)
    folder = claim_free(Path("outputs/compare"), Path.mkdir) if output is None else Path(output).expanduser()
    model = pipe.config.get("_name_or_path") or type(pipe).__name__
    conditions = {"model": str(model), **_described(arguments), **machine_conditions(machine)}
    with open_store(folder, conditions, machine) as store:
        # Nothing that we could read off a pipeline is sure to show a change of its weights, its LoRAs or its cache.
        store.is_verified = not store.results["dense"]
        sweep = Sweep(store, list(runners), named, distance, per_layer)
        for _ in sweep.run(runners, logger.info):
            save_clip_rows(sweep)
        return conclude(sweep, floor)


def _named_configs(configs: Config | Iterable[Config]) -> dict[SparseConfig, str | None]:
    is_one = isinstance(configs, (str, os.PathLike, SparseConfig, Mapping)) or not isinstance(configs, Iterable)
    sources: list[Any] = [configs] if is_one else list(configs)  # type: ignore[arg-type]
    if not sources:
        raise InputError("configs is empty; give at least one, such as ['fast']")
    named: dict[SparseConfig, str | None] = {}
    for source in sources:
        config = SparseConfig.from_dict(source) if isinstance(source, Mapping) else make_config(source)
        named.setdefault(config, os.fspath(source) if isinstance(source, (str, os.PathLike)) else None)
    return named


def _rows(prompts: Prompts) -> list[dict[str, Any]]:
    if isinstance(prompts, str) and names_a_file(prompts):
        prompts = Path(prompts)
    entries: list[Any] = [prompts] if isinstance(prompts, (str, os.PathLike, Mapping)) else list(prompts)
    rows: list[dict[str, Any]] = []
    for entry in entries:
        if isinstance(entry, os.PathLike) or (isinstance(entry, str) and is_prompt_file(entry)):
            if not os.path.isfile(os.path.expanduser(entry)):
                raise FileNotFoundError(
                    f"there is no prompt file {os.fspath(entry)!r}; if it is a prompt, put it in a list"
                )
            rows += read_prompts(entry)
        else:
            rows.append(dict(entry) if isinstance(entry, Mapping) else {"prompt": entry})
    for row in rows:
        if not isinstance(row.get("prompt"), str):
            raise InputError(f"each prompt must be text, or a dict with a 'prompt'; got {parsing.shown(row)}")
    return rows


def _cases(
    pipe: Any, rows: list[dict[str, Any]], seeds: list[Any], arguments: dict[str, Any]
) -> Iterable[tuple[Case, Runner]]:
    for row in rows:
        own = {name: value for name, value in row.items() if name not in ("prompt", "seed")}
        picture = own.get("image")
        name = Path(picture).name if isinstance(picture, (str, os.PathLike)) else None
        extra = _with_pictures(arguments | own)
        if "reference_images" in parameters_of(type(pipe)) and "image" in extra:
            extra["reference_images"] = [extra.pop("image")]
        for argument in extra:
            check_argument(type(pipe), argument)
        # With embeddings in its place, the prompt is only the clip's name.
        is_embedded = any(argument.startswith("prompt_embeds") for argument in extra)
        request = Request(prompt=None if is_embedded else row["prompt"], steps=extra.pop("num_inference_steps", None))
        call_arguments(type(pipe), request, extra)
        for seed in [row["seed"]] if row.get("seed") is not None else seeds:
            runner = Runner(pipe, pipe._execution_device, replace(request, seed=seed), extra)
            yield (
                Case(row["prompt"], runner.request.seed, name, digest(_described(_unpacked(own))) if own else None),
                runner,
            )


def _with_pictures(arguments: dict[str, Any]) -> dict[str, Any]:
    """`arguments`, with each path of a picture replaced by the picture."""
    return {
        name: load_image(os.path.expanduser(value))
        if str(name).endswith("image") and isinstance(value, (str, os.PathLike))
        else value
        for name, value in arguments.items()
    }


def _unpacked(value: Any) -> Any:
    """With paths, NumPy's numbers and dataclasses as plain values, so that rows that differ only in those differ."""
    if is_dataclass(value):
        value = {field.name: getattr(value, field.name) for field in fields(value)}
    if isinstance(value, Mapping):
        return {name: _unpacked(entry) for name, entry in value.items()}
    if isinstance(value, (list, tuple)):
        return [_unpacked(entry) for entry in value]
    return (
        os.fspath(value) if isinstance(value, os.PathLike) else value.item() if isinstance(value, np.generic) else value
    )


def _described(value: Any) -> Any:
    """Arguments as JSON can hold them. Pictures and tensors become digests of their contents."""
    if isinstance(value, Mapping):
        return {str(name): _described(entry) for name, entry in _with_pictures(dict(value)).items()}
    if isinstance(value, (list, tuple)):
        return [_described(entry) for entry in value]
    if isinstance(value, (Image.Image, np.ndarray, torch.Tensor)):
        array = np.asarray(value.detach().float().cpu() if isinstance(value, torch.Tensor) else value)
        return f"{'x'.join(map(str, array.shape))} {hashlib.sha256(array.tobytes()).hexdigest()[:12]}"
    if value is None or isinstance(value, (str, int, float)):
        return value
    return getattr(value, "__qualname__", type(value).__name__)
