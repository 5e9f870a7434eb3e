"""The programs that run a model. Each only translates its own steps, layouts and calls for `runtime`."""
