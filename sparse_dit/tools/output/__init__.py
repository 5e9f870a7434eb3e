"""Clips, tables and the description of the machine, as the commands write them."""
