"""The public interface that needs no diffusers: two attention functions, and `SparseAttention`."""
