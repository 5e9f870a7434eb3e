"""The order of one sample's video tokens, for each head."""

from typing import NamedTuple

from torch import Tensor


class Order(NamedTuple):
    """Permutations of the video's tokens, each int32 [heads, video_tokens]. Values follow the keys."""

    query: Tensor
    key: Tensor

    def of_heads(self, heads: slice) -> "Order":
        return Order(self.query[heads], self.key[heads])

    def for_heads(self, chosen: Tensor, otherwise: "Order") -> "Order":
        """This order in the heads where the bool [heads] is set, and `otherwise` in the rest."""
        chosen = chosen[:, None]
        return Order(self.query.where(chosen, otherwise.query), self.key.where(chosen, otherwise.key))
