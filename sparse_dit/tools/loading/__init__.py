"""From a request to a loaded pipeline and its arguments."""
