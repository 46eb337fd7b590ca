"""Attention in one kernel. `choice` says when and in which tiles, and `tiles` puts the code together."""
