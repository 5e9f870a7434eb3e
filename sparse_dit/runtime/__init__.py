"""One run: its step, what it holds for each layer and sample, and its stats."""
