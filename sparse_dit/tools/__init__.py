"""Loading, running and measuring pipelines: what the commands are made of."""
