"""The pipelines that publish a layout of their video tokens, and what each offers under the server's settings."""

from typing import Any, NamedTuple


class Family(NamedTuple):
    layers: tuple[str, ...]
    """Where a transformer has the attention over the video, with * for the block's number."""
    publishes_total: bool = False
    """The forward context has the number of steps. Otherwise `diffuse` is given the timesteps."""
    no_forecast: str | None = None
    """Why no step can be skipped. Otherwise each pass goes through `predict_noise`, which returns its velocity."""


_WAN = Family(("blocks.*.attn1.attn", "vace_blocks.*.attn1.attn"))
_DISTILLED = "a distilled model has no step to spare"

FAMILIES = {
    "Wan22Pipeline": _WAN,
    "Wan22I2VPipeline": _WAN,
    "Wan22VACEPipeline": _WAN,
    "WanT2VDMD2Pipeline": _WAN._replace(no_forecast=_DISTILLED),
    "WanI2VDMD2Pipeline": _WAN._replace(no_forecast=_DISTILLED),
    "MiniMaxH3Pipeline": Family(
        ("blocks.*.attn.attention",),
        publishes_total=True,
        no_forecast="one pass of MiniMax-H3 serves a video and a sound whose noise levels differ",
    ),
}
"""By the name of the pipeline's own class. A subclass may have a sampler of its own, so it counts as unknown."""

SPARSE_BACKENDS = ("FASTVIDEO_VSA", "RAINFUSION_ATTN")
"""vLLM-Omni's own sparse attention."""


def why_not_forecast(family: Family, pipeline: Any, od_config: Any) -> str | None:
    if family.no_forecast:
        return family.no_forecast
    if getattr(pipeline, "is_dmd", False):
        return _DISTILLED
    if od_config.cache_backend not in (None, "none"):
        return (
            f"the cache back end {od_config.cache_backend} skips work too, and each would build on the other's guesses"
        )
    if od_config.parallel_config.pipeline_parallel_size > 1:
        return "under pipeline parallelism most ranks never see a pass's velocity"
    return None


def why_not_sparse(od_config: Any) -> str | None:
    parallel = od_config.parallel_config
    if parallel.ring_degree > 1 or parallel.allgather_degree > 1:
        return "under ring or all-gather parallelism no rank has the whole sequence. Use Ulysses instead"
    return None
