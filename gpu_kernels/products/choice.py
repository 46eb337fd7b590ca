"""Chooses the kind of kernel for a product."""

from fusion.core.kernel import Launch
from fusion.core.product_loops import as_reduction
from fusion.gpu_kernels.generate import generate
from fusion.gpu_kernels.products.depthwise import generate_depthwise, is_depthwise
from fusion.gpu_kernels.products.skinny import is_skinny
from fusion.gpu_kernels.products.tiled import generate_tiled
from fusion.gpu_kernels.products.tilings import Limits
from fusion.gpu_kernels.source import Call


def generate_product(launch: Launch, limits: Limits, group_size: int) -> Call:
    """The kernel for a launch that has a product, in groups of at most `group_size` items, a power of two."""
    product = launch.product
    assert product is not None
    if is_depthwise(product):
        return generate_depthwise(launch, product, limits, group_size)
    if is_skinny(product):
        return generate(as_reduction(launch, product, product.left), group_size, limits.is_cpu)
    return generate_tiled(launch, product, limits, group_size)
