"""A ComfyUI node. Only `node` imports ComfyUI; the rest works on the objects that its wrappers are handed."""
