"""Everything that concerns diffusers: the processor, the model families, and how calls reach the runtime."""
