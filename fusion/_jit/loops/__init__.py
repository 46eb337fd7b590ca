"""Compiles a loop, with its branches, helpers and small array work, into one native function."""
