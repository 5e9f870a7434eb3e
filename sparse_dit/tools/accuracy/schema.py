"""What results.json must hold to be resumed. People edit the file, so it is checked each time that it is opened."""

from __future__ import annotations

from typing import Any

from pydantic import BaseModel, ConfigDict, Field, NonNegativeFloat, NonNegativeInt, PositiveFloat


class _Checked(BaseModel):
    model_config = ConfigDict(strict=True, allow_inf_nan=False)


class _Baseline(_Checked):
    model_config = ConfigDict(extra="forbid")

    kernel: str = Field(pattern="^(torch default|cudnn|flash|efficient|the model's own)$")
    shape: list[int]
    calls_per_step: NonNegativeFloat
    call_s: NonNegativeFloat
    best_call_s: NonNegativeFloat
    trials_s: dict[str, float]


class _Dense(_Checked):
    prompt: str
    seed: int
    seconds: PositiveFloat
    digest: str | None = None


class _Figures(_Checked):
    psnr_db: float
    ssim: float
    lpips: float | None
    flicker: float | None = None
    audio_psnr_db: float | None = None
    worst_frame: int
    worst_frame_psnr_db: float
    frame_psnr_db: list[float]


class _Stats(_Checked):
    sparse_calls: NonNegativeInt
    dense_calls: NonNegativeInt
    dense_reasons: dict[str, int]
    achieved_sparsity: float
    run_sparsity: float = Field(default=0.0, lt=1)
    precision: str = "native"
    computed_passes: NonNegativeInt = 0
    forecast_passes: NonNegativeInt = 0
    backend: str | None
    method: str | None
    notes: list[str]


class _Clip(_Figures):
    seconds: PositiveFloat
    file: str
    stats: _Stats


class _LayerError(_Checked):
    layer: NonNegativeInt
    name: str
    step: NonNegativeInt
    error: float


class _Entry(_Checked):
    config: dict[str, Any]
    clips: dict[str, _Clip]
    layers: dict[str, list[_LayerError]]


class Results(_Checked):
    environment: dict[str, Any]
    conditions: dict[str, Any]
    baseline: _Baseline | None
    dense: dict[str, _Dense]
    floor: dict[str, _Figures]
    sparse: dict[str, _Entry]
    has_audio: bool = False
    read: dict[str, str | None] = {}
    written: dict[str, str] = {}
