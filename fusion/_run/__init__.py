"""Runs plans: the devices, the executor, and streaming."""
