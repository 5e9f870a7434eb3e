"""The timing of whole pipelines, behind `sparse-dit latency`."""
