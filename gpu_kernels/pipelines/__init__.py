"""Several steps of a stencil as one kernel."""
