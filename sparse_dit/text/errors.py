"""The error for what a user can put right."""


class InputError(ValueError):
    """A mistake in a setting, a flag or a file. The commands print it as one line; any other ValueError is a bug."""
