"""The public names for matrix products, convolutions, pooling and resizing."""

from fusion._operator import numpy_operator, own_operator
from fusion._ops import convolution, images

__all__ = [
    "avg_pool2d",
    "conv2d",
    "depthwise_conv2d",
    "dot",
    "inner",
    "matmul",
    "max_pool2d",
    "resize_image",
    "tensordot",
    "vdot",
    "vecdot",
]

avg_pool2d = own_operator(images.avg_pool2d)
conv2d = own_operator(convolution.conv2d)
depthwise_conv2d = own_operator(convolution.depthwise_conv2d)
max_pool2d = own_operator(images.max_pool2d)
resize_image = own_operator(images.resize_image)

dot = numpy_operator("dot")
inner = numpy_operator("inner")
matmul = numpy_operator("matmul")
matmul.__doc__ = f"{matmul.__doc__}\n`bias=` is added to each row, as in `conv2d`."
tensordot = numpy_operator("tensordot")
vdot = numpy_operator("vdot")
vecdot = numpy_operator("vecdot")
