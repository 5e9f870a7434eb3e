"""`pooled`: raster order, blocks ranked by mean query against mean key, and the rest dropped."""

from torch import Tensor

from sparse_dit.core.call import Call
from sparse_dit.core.memory import within_memory
from sparse_dit.core.stages import Stages


def attend_pooled(call: Call, stages: Stages) -> Tensor | int:
    """Fill `call.output`, and return the query-key pairs computed."""
    return within_memory(lambda: stages.pooled(call), call.query, call.key)
