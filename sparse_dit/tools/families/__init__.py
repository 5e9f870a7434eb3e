"""What the tools know about each family of models. Imports no torch, so that `--help` stays quick."""
