"""`--lora [PART=]FILE[:WEIGHT]`: finding the files before the model is loaded, and then loading them."""

from __future__ import annotations

import logging
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from huggingface_hub import hf_hub_download
from safetensors import SafetensorError, safe_open

from sparse_dit.text.errors import InputError

logger = logging.getLogger(__name__)

_SPEC = re.compile(r"(?:(?P<part>transformer(?:_2)?)=)?(?P<source>.+?)(?::(?P<weight>-?\d*\.?\d+))?", re.DOTALL)
_HUB_FILE = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?:/(.+))?")
_USUAL_NAME = "pytorch_lora_weights.safetensors"
# Wan 2.2's LoRAs come in pairs, one for the high-noise transformer and one for the low-noise one.
_NOISE_LEVEL = re.compile(r"(?<![a-z])(high|low)(?:[-_ ]?noise|(?![a-z]))")


class Lora(NamedTuple):
    file: Path
    weight: float
    parts: tuple[str, ...]
    """The transformers that it goes into."""


def find_loras(specs: Sequence[str], pipeline_class: type, transformers: Sequence[str]) -> list[Lora]:
    """Each as a local file that has been opened once. `transformers` names those that the pipeline has."""
    if specs and not hasattr(pipeline_class, "load_lora_weights"):
        raise InputError(f"{pipeline_class.__name__} takes no LoRA; leave out --lora")
    return [_find(spec, transformers) for spec in specs]


def with_absolute_path(spec: str) -> str:
    """`spec` as it can be given from any folder. A hub id stays as it is."""
    match = _parse(spec)
    source = os.path.expanduser(match["source"])
    source = os.path.abspath(source) if os.path.exists(source) else source
    return spec[: match.start("source")] + source + spec[match.end("source") :]


def load_loras(pipe: Any, loras: Sequence[Lora]) -> None:
    weights = {}
    for number, lora in enumerate(loras, start=1):
        for part in lora.parts:
            name = f"lora_{number}_{part}"
            second = {"load_into_transformer_2": True} if part == "transformer_2" else {}
            unfit = f"--lora: {lora.file} does not fit this model's {part}"
            try:
                pipe.load_lora_weights(lora.file.parent, weight_name=lora.file.name, adapter_name=name, **second)
            except (ValueError, KeyError, RuntimeError) as error:
                raise InputError(f"{unfit} ({str(error)[:300]}); use one that was trained for it") from error
            # diffusers only logs it when no weight matches.
            if not any(name in names for names in pipe.get_list_adapters().values()):
                raise InputError(f"{unfit}: none of its weights names a layer; use one that was trained for it")
            weights[name] = lora.weight
        logger.info("LoRA %s at weight %g in %s", lora.file.name, lora.weight, " and ".join(lora.parts))
    if weights:
        pipe.set_adapters(list(weights), list(weights.values()))


def _parse(spec: str) -> re.Match[str]:
    match = _SPEC.fullmatch(spec)
    assert match is not None
    return match


def _find(spec: str, transformers: Sequence[str]) -> Lora:
    match = _parse(spec)
    file, part = _local_file(match["source"]), match["part"]
    if file.suffix == ".safetensors":
        try:
            safe_open(file, "pt")
        except SafetensorError as error:
            raise InputError(f"--lora: {file} is damaged or incomplete ({error}); download it again") from None
    elif file.suffix not in (".bin", ".pt"):
        raise InputError(f"--lora: {file} is not a file of weights; give a .safetensors file")
    if part is not None and part not in transformers:
        raise InputError(f"--lora: the model has no {part}; leave out {part}=")
    levels = set(_NOISE_LEVEL.findall(file.name.lower()))
    if part is None and len(transformers) == 2 and len(levels) == 1:
        part = "transformer" if levels == {"high"} else "transformer_2"
    return Lora(file, float(match["weight"] or 1), (part,) if part else tuple(transformers))


def _local_file(source: str) -> Path:
    path = Path(source).expanduser()
    if path.is_dir():
        files = sorted(path.glob("*.safetensors"))
        if len(files) != 1:
            raise InputError(f"--lora: {source} holds {len(files)} .safetensors files; name the one to load")
        return files[0]
    if path.is_file():
        return path
    on_hub = _HUB_FILE.fullmatch(source)
    if on_hub is None or on_hub[1].endswith(".safetensors") or Path(path.parts[0]).is_dir():
        raise InputError(f"--lora: there is no file {source!r}; give one, or OWNER/REPOSITORY/FILE on the hub")
    try:
        return Path(hf_hub_download(on_hub[1], on_hub[2] or _USUAL_NAME))
    except (OSError, ValueError) as error:
        raise InputError(
            f"--lora: {source!r} is not a file, and the Hugging Face hub gave no {on_hub[2] or _USUAL_NAME} for "
            f"{on_hub[1]}; write OWNER/REPOSITORY/FILE, and check the connection and your access"
        ) from error
