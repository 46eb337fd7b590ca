"""Attention, with scores that never leave the stack. `plan` chooses the stages, and `blocks` writes the code."""
