"""Queries, keys and values with the structure that sparse attention feeds on."""

import torch
from torch.nn.functional import interpolate, normalize, rms_norm, scaled_dot_product_attention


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


def smooth_field(grid, head_dim, generator):
    """[tokens, head_dim] of unit length: a smooth field over the video, with noise on it."""
    coarse = torch.randn(1, head_dim, 2, 4, 8, generator=generator)
    field = interpolate(coarse, grid, mode="trilinear")[0].flatten(1).T
    return rms_norm(field / field.std() + 0.5 * torch.randn(field.shape, generator=generator), [head_dim])


def rotated(tokens, grid):
    """Under a rotary embedding of the three axes."""
    pairs = torch.arange(tokens.shape[1] // 2)
    angles = torch.cartesian_prod(*map(torch.arange, grid))[:, pairs % 3] * 0.42 ** (pairs // 3)
    first, second = tokens.chunk(2, 1)
    return torch.cat([first * angles.cos() - second * angles.sin(), first * angles.sin() + second * angles.cos()], 1)


def hard_head(kind, grid, seed, head_dim=64):
    """Query, key and value of one head. An `outlier` is a large token that no query attends to."""
    generator = torch.Generator().manual_seed(seed)
    field = smooth_field(grid, head_dim, generator)
    query, key, value = rms_norm(field @ torch.randn(3, head_dim, head_dim, generator=generator), [head_dim])
    if kind == "sharp":
        key = rotated(key, grid)
        query = 3 * key
    elif kind == "flat":
        query = 0.3 * query
    elif kind == "positional":
        key = rotated(key[:1] + 0.3 * key, grid)
        query = 2 * key
    else:
        away = normalize(torch.randn(head_dim, generator=generator), dim=0)
        query, key = 2 * query + 10 * away, key - (key @ away)[:, None] * away
        token, gain = len(key) // 2 + seed % 100, 10 ** (1 + 2 * torch.rand(2, generator=generator))
        key[token], value[token] = -8 * gain[0] * away, gain[1] * value[token]
    return query[None, None], key[None, None], value[None, None]
