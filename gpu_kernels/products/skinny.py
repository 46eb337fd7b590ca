"""Products that use each element too seldom for tiles to pay. They run as ordinary reductions."""

from fusion.core.products import Product, ProductKind

# Coordinates and colours: matrices with sides this short would leave most of the smallest tile empty.
_SHORT_SIDE = 8


def is_skinny(product: Product) -> bool:
    if product.kind != ProductKind.MATMUL:
        return False
    *batch, rows, columns = product.shape
    depth = product.left.layout.shape[-1]
    for extent, stride in zip(batch, product.right.layout.strides, strict=False):
        rows *= 1 if stride else extent
    shortest, middle, _ = sorted((rows, columns, depth))
    return shortest == 1 or middle <= _SHORT_SIDE
