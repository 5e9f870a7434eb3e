"""The stages of a sparse call in plain torch. They are the definition; a back end may subclass them to fuse some."""

from dataclasses import dataclass

import torch
from torch import Tensor

from sparse_dit.core.call import Call
from sparse_dit.core.compensation import ABSENT, StandIns, merge, select_and_summarise
from sparse_dit.core.ordering.clusters import Side, cluster_orders
from sparse_dit.core.ordering.order import Order
from sparse_dit.core.packing import invert, pack, source_index, take, unpack
from sparse_dit.core.selection import count_pairs, pooled_log_mass, select


@dataclass(frozen=True)
class Plan:
    """Ordered tokens, the blocks that their rows keep, and the stand-ins for the others."""

    query: Tensor
    key: Tensor
    value: Tensor
    mask: Tensor
    stand_ins: StandIns


class Stages:
    """`pooled` and `execute` fill `call.output`, and return the query-key pairs that they computed."""

    chunk_tokens = 1 << 18
    """Heads x tokens that go through the stages at once."""

    def pooled(self, call: Call) -> Tensor | int:
        query = pack(call.query, call.query_layout)
        key, value = pack(call.key, call.key_layout), pack(call.value, call.key_layout)
        free = call.budget.free_queries
        mask = select_pooled(query, key, call)
        (output,) = call.attend_blocks(query[:, free], key, value, mask, lse=False)
        unpack(output, free.start, call.query_layout, call.output)
        call.attend_dense_rows(query, key, value)
        return count_pairs(mask, call.budget)

    def cluster(self, query: Side, key: Side) -> tuple[Tensor, Tensor]:
        return cluster_orders(query, key)

    def probe_errors(self, call: Call, query_index: Tensor, key_index: Tensor, probes: Tensor) -> Tensor:
        """[candidates, heads]: the squared error of the queries `probes`, one in each row that `query_index` lists.

        Both indices have the heads of one candidate order after those of another.
        """
        query = call.query.index_select(1, probes)
        key, value = pack(call.key, call.key_layout), pack(call.value, call.key_layout)
        dense = call.backend.dense(query[None], key[None], value[None], call.scale)[0].float()
        candidates = zip(query_index.split(len(query)), key_index.split(len(query)), strict=True)
        outputs = (_attend_probes(call, query.float(), _plan(call, *indices)) for indices in candidates)
        return torch.stack([(output - dense).square().sum((1, 2)) for output in outputs])

    def plan(self, call: Call, order: Order) -> Plan:
        """Gather the tokens, select blocks and summarise the rest. This plan leaves out the rows of the border."""
        query_index = source_index(order.query, call.query_layout)[:, call.budget.free_queries]
        return _plan(call, query_index, source_index(order.key, call.key_layout))

    def execute(self, call: Call, order: Order, plan: Plan) -> Tensor | int:
        exact, lse = call.attend_blocks(plan.query, plan.key, plan.value, plan.mask, lse=True)
        rows = [merge(plan.query, exact, lse, plan.stand_ins, call.budget.block_shape[0], call.scale)]
        for span in call.budget.dense_queries:
            queries = take(call.query, source_index(order.query, call.query_layout)[:, span])
            dense = call.backend.dense(queries[None], plan.key[None], plan.value[None], call.scale)[0]
            rows.insert(0 if span.start < call.budget.free_queries.start else len(rows), dense)
        ordered = torch.cat(rows, dim=1) if len(rows) > 1 else rows[0]
        video = order.query.shape[1]
        unpack(take(ordered, invert(order.query)), 0, call.query_layout, call.output)
        unpack(ordered[:, video:], video, call.query_layout, call.output)
        return count_pairs(plan.mask, call.budget)


def select_pooled(query: Tensor, key: Tensor, call: Call) -> Tensor:
    """The mask of the free rows, from the packed query and key."""
    budget = call.budget
    log_mass = pooled_log_mass(query[:, budget.free_queries], key, budget.block_shape, call.scale)
    return select(log_mass[..., budget.free_columns.start : budget.free_columns.stop], log_mass, budget)


def _plan(call: Call, query_index: Tensor, key_index: Tensor) -> Plan:
    query, key, value = take(call.query, query_index), take(call.key, key_index), take(call.value, key_index)
    return Plan(query, key, value, *select_and_summarise(query, key, value, call.budget, call.scale))


def _attend_probes(call: Call, query: Tensor, plan: Plan) -> Tensor:
    """Each query under the row of the plan that has its number."""
    kept = plan.mask[..., None].expand(-1, -1, -1, call.budget.block_shape[1]).flatten(2)
    logits = torch.where(kept[..., : call.budget.key_tokens], (query * call.scale) @ plan.key.float().mT, ABSENT)
    exact = logits.softmax(-1) @ plan.value.float()
    return merge(query, exact, logits.logsumexp(-1), plan.stand_ins, 1, call.scale)
