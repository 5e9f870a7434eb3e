"""Queries, keys and values with the structure that sparse attention feeds on."""

import torch
from torch.nn.functional import scaled_dot_product_attention


def clumped(tokens, heads=2, head_dim=64, batch=1, clumps=24, seed=0):
    """Tokens attend to those of their own clump, and clumps are scattered over the sequence."""
    generator = torch.Generator().manual_seed(seed)
    centres = torch.randn(2, batch, heads, clumps, head_dim, generator=generator)
    members = centres[..., torch.randint(clumps, (tokens,), generator=generator), :]
    noise = torch.randn(3, batch, heads, tokens, head_dim, generator=generator)
    return 0.7 * members[0] + 0.4 * noise[0], 0.7 * members[0] + 0.4 * noise[1], members[1] + noise[2]


def local(tokens, heads=2, head_dim=64, seed=0):
    """Tokens attend to their neighbours in the sequence, and most of their variance has nothing to do with that."""
    generator = torch.Generator().manual_seed(seed)
    noise = torch.randn(4, 1, heads, tokens + 31, head_dim, generator=generator)
    position = noise[0].unfold(2, 32, 1).sum(-1) * (1.2 / 32**0.5)
    return position + 0.5 * noise[1, :, :, :tokens], position + 0.5 * noise[2, :, :, :tokens], noise[3, :, :, :tokens]


def rotary(grid, heads, head_dim, seed=0):
    """[heads, tokens, head_dim] of little but position, as a rotary embedding leaves a constant vector."""
    generator = torch.Generator().manual_seed(seed)
    position = torch.cartesian_prod(*map(torch.arange, grid)).float()
    pairs = torch.arange(head_dim // 2)
    angles = position[:, pairs % 3] * 0.7 ** (pairs // 3)
    tokens = torch.cat([angles.sin(), angles.cos()], dim=-1) * torch.rand(heads, 1, head_dim, generator=generator) * 3
    return tokens + 0.1 * torch.randn(tokens.shape, generator=generator)


def error_of(output, query, key, value):
    """The relative error against dense attention."""
    dense = scaled_dot_product_attention(query.float(), key.float(), value.float(), enable_gqa=True)
    return ((output.float() - dense).norm() / dense.norm()).item()
