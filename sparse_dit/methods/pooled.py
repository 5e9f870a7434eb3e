"""`pooled`: raster order, blocks ranked by mean query against mean key, and the rest dropped."""

from torch import Tensor

from sparse_dit.methods.call import Call
from sparse_dit.packing import pack, unpack
from sparse_dit.selection import count_pairs, pooled_log_mass, select


def select_pooled(query: Tensor, key: Tensor, call: Call) -> Tensor:
    """The mask of the free rows, from the packed query and key."""
    budget = call.budget
    log_mass = pooled_log_mass(query[:, budget.free_queries], key, budget.block_shape, call.scale)
    return select(log_mass[..., budget.free_columns.start : budget.free_columns.stop], log_mass, budget)


def attend_pooled(call: Call) -> Tensor | int:
    """Fill `call.output`, and return the query-key pairs computed."""
    query = pack(call.query, call.query_layout)
    key, value = pack(call.key, call.key_layout), pack(call.value, call.key_layout)
    free = call.budget.free_queries
    mask = select_pooled(query, key, call)
    (output,) = call.attend_blocks(query[:, free], key, value, mask, lse=False)
    unpack(output, free.start, call.query_layout, call.output)
    call.attend_dense_rows(query, key, value)
    return count_pairs(mask, call.budget)
