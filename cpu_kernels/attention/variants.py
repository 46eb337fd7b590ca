"""What the code of the attention kernel depends on, and the words that it is given at run time."""

from typing import Generic, NamedTuple, TypeVar

from fusion.core.kernel import Weighting
from fusion.cpu_kernels.code import CACHE_LINE
from fusion.cpu_kernels.products.variants import Panel

Number = TypeVar("Number")

# For the epilogue of the results and for that of the scores: the word with its address, and that with its words' place.
FINISHING, SCORING, OWN_WORDS = (0, 2), (1, 3), 4
# A block is on the stack: this many rows, with so many bytes of scores each, and of sums in all. Twice the scores or
# half the rows were no faster.
MOST_ROWS, KEY_BYTES = 96, 512
SUM_BYTES = 48 << 10


class AttentionVariant(NamedTuple):
    """The panels of the keys and of the values, each with the height of its tiles."""

    keys: Panel
    key_height: int
    values: Panel
    value_height: int
    weighting: Weighting

    @property
    def block_keys(self) -> int:
        return KEY_BYTES // self.values.held.itemsize // self.keys.width * self.keys.width

    @property
    def pitch(self) -> int:
        """The elements from one row of scores to the next. A register may overhang the last key."""
        return self.block_keys + CACHE_LINE // 4

    @property
    def scores_at(self) -> int:
        """The bytes from the first product's sums to the scores, which replace them if they are of one dtype."""
        return 0 if self.keys.held == self.values.held else MOST_ROWS * self.pitch * self.keys.held.itemsize


class AttentionWords(NamedTuple, Generic[Number]):
    """Followed by tables of (extent, stride) that lead to each matrix of queries, of keys and of values.

    Offsets, strides and steps are in bytes. No row has a finite score beyond its number plus `diagonal`.
    """

    rows: Number
    block_rows: Number
    keys: Number
    depth: Number
    columns: Number
    diagonal: Number
    query_buffer: Number
    query_offset: Number
    query_axes: Number
    query_stride: Number
    query_step: Number
    key_buffer: Number
    key_offset: Number
    key_axes: Number
    key_panel: Number
    key_step: Number
    value_buffer: Number
    value_offset: Number
    value_axes: Number
    value_panel: Number
    value_step: Number
