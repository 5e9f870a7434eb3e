"""The maths in plain torch, which is its definition, and the contracts that back ends meet."""
