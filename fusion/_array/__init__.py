"""`Array`: a mutable, strided face on the immutable graph."""
