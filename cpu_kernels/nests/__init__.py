"""A loop nest as one native function."""
