"""`jit`: tracing Python functions, and replaying the traces that are known to be pure."""
