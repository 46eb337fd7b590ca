"""The public names for matrix products, attention, convolutions, pooling and resizing."""

from fusion._operator import numpy_operator, own_operator
from fusion._ops import attending, convolution, pooling, resizing, volumes

__all__ = [
    "attention",
    "avg_pool1d",
    "avg_pool2d",
    "avg_pool3d",
    "conv1d",
    "conv2d",
    "conv3d",
    "conv_transpose1d",
    "conv_transpose2d",
    "conv_transpose3d",
    "depthwise_conv2d",
    "dot",
    "inner",
    "matmul",
    "max_pool1d",
    "max_pool2d",
    "max_pool3d",
    "resize_image",
    "tensordot",
    "vdot",
    "vecdot",
]

attention = own_operator(attending.attention)
conv1d, conv_transpose1d = map(own_operator, volumes.of_rank(1))
conv2d, conv_transpose2d = map(own_operator, [convolution.conv2d, volumes.of_rank(2)[1]])
conv3d, conv_transpose3d = map(own_operator, volumes.of_rank(3))
depthwise_conv2d = own_operator(convolution.depthwise_conv2d)
max_pool1d, avg_pool1d = map(own_operator, pooling.of_rank(1))
max_pool2d, avg_pool2d = map(own_operator, pooling.of_rank(2))
max_pool3d, avg_pool3d = map(own_operator, pooling.of_rank(3))
resize_image = own_operator(resizing.resize_image)

dot = numpy_operator("dot")
inner = numpy_operator("inner")
matmul = numpy_operator("matmul")
matmul.__doc__ = f"{matmul.__doc__}\n`bias=` is added to each row, as in `conv2d`."
tensordot = numpy_operator("tensordot")
vdot = numpy_operator("vdot")
vecdot = numpy_operator("vecdot")
