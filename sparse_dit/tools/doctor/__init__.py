"""The check of each back end on this machine, behind `sparse-dit doctor`."""
