"""The stages that need only Triton's common language."""
