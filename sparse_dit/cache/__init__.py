"""Skipping whole steps: which to compute, and what to return for the others. It knows no host and no counter."""
