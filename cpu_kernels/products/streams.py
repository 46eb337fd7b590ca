"""Chooses which products are for the kernels of `thin`, and cuts them into items."""

import dataclasses
from collections.abc import Sequence

from fusion.core.kernel import WRITES, Access, Launch
from fusion.core.layout import Layout
from fusion.core.products import Product, ProductKind, is_thin, sum_dtype
from fusion.core.sizes import least, most
from fusion.cpu_kernels.code import CACHE_LINE
from fusion.cpu_kernels.products.variants import BLOCK_BYTES, STREAMS, ThinVariant, ThinWords, even_part, registers
from fusion.cpu_kernels.target import Target

_GROUP = 4
# With a matrix of 3000 x 3000 that is not packed already, tiles were faster beyond this many rows: if it is dense along
# its columns, and along its terms. They were also faster for a smaller matrix, or one with shorter lines.
_MOST_ROWS, _LARGE, _LONG_LINE = (16, 32), 1 << 17, 256
# Up to these sizes a reduction was 1.5 to 4 times as fast as tiles or streams, whose items are then too small.
_FLAT_TERMS, _FLAT_ROWS = 8, 12
# The elements in an item, and the terms for each sum that a part stores. Sharing out whole lines of a matrix of 768
# columns was 1.25 times as fast as sharing out its columns.
_ITEM, _TERMS_PER_SUM = 1 << 15, 96
# So many items keep 16 cores evenly busy.
_ENOUGH_ITEMS = 128
# What dot products read again and again stays in the second cache, as do the lines that two products share.
_CACHED_BYTES = 128 << 10
# How far ahead of its loads a stream asks for memory. With that, lines of 800 bytes were read 1.6 times as fast,
# and long ones alike. A matrix in the last cache was read a tenth slower.
_AHEAD_BYTES, _UNCACHED_BYTES = 2048, 16 << 20


def is_flat(product: Product) -> bool:
    """Whether a tiny matrix meets a few long lines, as a rotation does coordinates. That is for a reduction."""
    if (
        product.kind != ProductKind.MATMUL
        or product.left.dtype != product.right.dtype
        or product.left.dtype.kind != "f"
    ):
        return False
    (*_, terms, columns), strides = product.right.layout[:2]
    return bool(terms <= _FLAT_TERMS and product.shape[-2] <= _FLAT_ROWS and columns >= _LONG_LINE and strides[-1] == 1)


def is_streamed(product: Product, may_pack: bool = True) -> bool:
    """Whether it is for the kernels of `thin`. They take more rows if tiles would have to pack on every call."""
    layout, rows = product.right.layout, product.shape[-2]
    if product.kind != ProductKind.MATMUL or product.right.dtype.kind != "f" or product.packed or len(layout.shape) > 2:
        return False
    if is_flat(product):
        return False
    if may_pack or rows <= _GROUP:
        return is_thin(rows, layout)
    along_terms = _is_along_terms(product)
    is_large = rows <= _MOST_ROWS[along_terms] and layout.size >= _LARGE and layout.shape[not along_terms] >= _LONG_LINE
    return is_large and is_thin(1, layout)


def streamed(launch: Launch) -> Launch | None:
    """The launch, or else that of the transposed product, if it is for these kernels."""
    product = launch.product
    if product is None or launch.attention is not None or len(product.shape) > 2 or product.right.dtype.kind != "f":
        return None
    left, right = (each._replace(layout=transposed(each.layout)) for each in (product.right, product.left))
    turned = product._replace(shape=product.shape[::-1], left=left, right=right)
    # Tiles read a left operand with dense rows in streams too.
    if product.shape[1] < product.shape[0] and is_streamed(turned, may_pack=_is_along_terms(turned)):
        accesses = tuple(each._replace(strides=(each.strides[0][::-1],)) for each in launch.accesses)
        return dataclasses.replace(launch, extents=(turned.shape,), accesses=accesses, product=turned)
    return launch if is_streamed(product, may_pack=False) else None


def transposed(layout: Layout) -> Layout:
    """With its last two axes exchanged."""
    shape, strides = ((*each[:-2], each[-1], each[-2]) for each in layout[:2])
    return Layout(shape, strides, layout.offset)


def _is_along_terms(product: Product) -> bool:
    return bool(product.right.layout.strides[1] != 1)


def cut(product: Product, left_stride: int, target: Target) -> tuple[ThinVariant, ThinWords[int]]:
    """The depth of a part decides the order of a sum, so it depends on the shape alone."""
    total, right, rows = sum_dtype(product.left.dtype), product.right, product.shape[0]
    (terms, columns), along_terms = right.layout.shape, _is_along_terms(product)
    group = 1 if rows == 1 else 2 if rows == 2 else _GROUP
    groups, unit = -(-rows // group), CACHE_LINE // total.itemsize
    room, streams = BLOCK_BYTES // (groups * group * total.itemsize), STREAMS
    if along_terms:
        streams = STREAMS if (group + 1) * STREAMS < registers(target) else STREAMS // 2
        depth = even_part(terms, _CACHED_BYTES // (group * total.itemsize), unit)
        wanted = most(_ITEM // depth, columns * -(-terms // depth) // _ENOUGH_ITEMS, streams)
        width = even_part(columns, least(wanted, room), streams)
    else:
        width, parts = even_part(columns, room, unit), 1
        while 2 * parts * most(_ITEM // width, _TERMS_PER_SUM * rows) <= terms and parts < _ENOUGH_ITEMS:
            parts *= 2  # which most numbers of cores divide
        depth = -(-terms // (parts * STREAMS)) * STREAMS
    lanes, stride = target.vector_bytes // total.itemsize, right.layout.strides[along_terms]
    size, ahead, pace = right.dtype.itemsize, 0, 0
    if groups > 1 or right.layout.size * size > _UNCACHED_BYTES:
        # The groups take turns to ask for the next line, so that memory is never idle.
        run, pace = (depth if along_terms else width) * size, -(-lanes * size // groups)
        ahead = -(-_AHEAD_BYTES // run) * stride * size if groups > 1 or run <= 2 * _AHEAD_BYTES else _AHEAD_BYTES
    words = ThinWords(rows, columns, terms, width, depth, left_stride, stride, ahead, pace)
    return ThinVariant(total, right.dtype, lanes, group, streams, along_terms), words


def cut_for_both(words: ThinWords[int], itemsize: int) -> tuple[ThinWords[int], int]:
    """The words of dot products that share their pass, and the lines in an item."""
    block = most(1, least(_CACHED_BYTES // (words.terms * itemsize), BLOCK_BYTES // CACHE_LINE) // STREAMS) * STREAMS
    lines = most(_TERMS_PER_SUM // 2, _ITEM // words.terms, -(-words.columns // _ENOUGH_ITEMS))
    return words._replace(width=block), -(-lines // STREAMS) * STREAMS


def paired(launches: Sequence[Launch]) -> list[tuple[Launch, ...]]:
    """The launches in an order in which they may run. Two vectors by the two sides of one matrix share a pass over it.

    Those are given together: the launch of dot products, and the other, which may use its results.
    """
    pairs: list[tuple[Launch, ...]] = []
    waiting: dict[int, tuple[int, Launch]] = {}  # for a matrix's buffer: the latest product that could share it
    for launch in launches:
        own = streamed(launch) if launch.product is not None and 1 in launch.product.shape else None
        if own is not None and own.product is not None and _can_share(own.product):
            position, earlier = waiting.pop(own.product.right.buffer, (0, None))
            between = (each for pair in pairs[position + 1 :] for each in pair)
            if earlier and (pair := _pair(earlier, own)) and all(_are_unrelated(own, each) for each in between):
                pairs[position] = pair
                continue
            waiting[own.product.right.buffer] = len(pairs), own
        pairs.append((launch,))
    return pairs


def _can_share(product: Product) -> bool:
    """The vector needs no copy, and a block of lines stays in some cache."""
    left, right = product.left, product.right
    if product.shape[0] != 1 or left.layout.strides[1] != 1 or left.dtype != sum_dtype(left.dtype):
        return False
    line, lines = right.layout.shape if _is_along_terms(product) else right.layout.shape[::-1]
    return line * left.dtype.itemsize <= _CACHED_BYTES and lines * line >= _LARGE and lines >= 8 * _TERMS_PER_SUM


def _pair(earlier: Launch, later: Launch) -> tuple[Launch, Launch] | None:
    first, second = earlier.product, later.product
    assert first is not None and second is not None
    is_mirrored = first.right == second.right._replace(layout=transposed(second.right.layout))
    if not is_mirrored or first.left.dtype != second.left.dtype or _is_along_terms(first) == _is_along_terms(second):
        return None
    if not _is_along_terms(first):
        return (later, earlier) if _are_unrelated(earlier, later) else None
    # Each factor of the second is there once the first has finished the same line.
    for step in (step for step in earlier.kernel.instructions if step.op in WRITES):
        access, factors = earlier.accesses[step.attribute], second.left
        is_factor = (step.dtype, access.offset, access.strides[0][1]) == (factors.dtype, factors.layout.offset, 1)
        if access.buffer == factors.buffer and not is_factor:
            return None
    return earlier, later


def _written(launch: Launch) -> set[int]:
    return {launch.accesses[step.attribute].buffer for step in launch.kernel.instructions if step.op in WRITES}


def _used(launch: Launch) -> set[int]:
    operands = [each for part in launch.parts if part.product is not None for each in part.product.operands]
    accesses: list[Access] = [each for part in launch.parts for each in part.accesses]
    return {each.buffer for each in operands} | {each.buffer for each in accesses}


def _are_unrelated(one: Launch, other: Launch) -> bool:
    return not (_written(one) & _used(other) or _written(other) & _used(one))
