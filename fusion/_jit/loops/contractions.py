"""`einsum` and `tensordot` in a nest, as the sum of a broadcast product."""

import functools
import string
from typing import Any

import numpy as np

from fusion._jit.loops.functions import Library, provides
from fusion._jit.loops.views import Index
from fusion.core.dtypes import BOOL
from fusion.core.nest import Value


def _contracted(library: Library, terms: list[str], output: str, arrays: list[Any]) -> Any:
    sweeps, extents = library.sweeps, dict[str, Value]()
    for term, array in zip(terms, arrays, strict=True):
        for letter, extent in zip(term, array.shape, strict=True):
            extents[letter] = library.same_extent(extents.get(letter, extent), extent)
    letters = [*output, *(letter for letter in extents if letter not in output)]
    dtype, is_summed = np.result_type(*(each.dtype for each in arrays)), len(letters) > len(output)
    if dtype == BOOL or len(set(output)) < len(output) or not (is_summed or arrays[1:]):  # the last is a view
        library.refuse("this product has no machine code")
    shape = [extents[letter] for letter in letters]
    if is_summed and all(len(set(term)) < len(letters) for term in terms):
        library.require_small(shape)

    def spread(term: str, array: Any) -> Any:
        def element(index: Index) -> Value:
            return library.builder.cast(sweeps.element(array, [index[letters.index(x)] for x in term]), dtype)

        return sweeps.formula(dtype, shape, element, array)

    product = functools.reduce(functools.partial(library.ufunc, np.multiply), map(spread, terms, arrays))
    return library.sum(product, tuple(range(len(output), len(letters))), dtype) if is_summed else product


@provides(np.einsum)
def _einsum(library: Library, subscripts: Any, *operands: Any) -> Any:
    given, arrow, output = library.fixed(subscripts).replace(" ", "").partition("->")
    terms, letters = given.split(","), given.replace(",", "")
    output = output if arrow else "".join(sorted(letter for letter in letters if letters.count(letter) == 1))
    if not set(letters + output) <= set(string.ascii_letters) or any(len(set(x)) < len(x) for x in terms):
        library.refuse("there is no machine code for these subscripts")
    return _contracted(library, terms, output, [*map(library.asarray, operands)])


@provides(np.tensordot)
def _tensordot(library: Library, a: Any, b: Any, axes: Any = 2) -> Any:
    a, b, axes = library.asarray(a), library.asarray(b), library.fixed(axes)
    own, others = list(string.ascii_lowercase[: len(a.shape)]), list(string.ascii_uppercase[: len(b.shape)])
    pairs = (range(-axes, 0), range(axes)) if isinstance(axes, int) else map(np.atleast_1d, axes)
    for first, second in zip(*pairs, strict=True):
        others[second] = own[first]
    output = "".join(letter for letter in own + others if (own + others).count(letter) == 1)
    if not output or any((own + others).count(letter) > 2 for letter in own):  # the first is an array without axes
        library.refuse("this product has no machine code")
    return _contracted(library, ["".join(own), "".join(others)], output, [a, b])
