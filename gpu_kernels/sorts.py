"""Sorts rows: short ones by a network in local memory, and long ones by a radix sort, a byte at a time."""

from functools import partial
from typing import NamedTuple

import numpy as np

from fusion.core.dtypes import BOOL, INT32, UINT32, DType, to_bits, unsigned_like
from fusion.core.kernel import Launch
from fusion.core.sizes import least, most
from fusion.gpu_kernels.generate import NARROW_LIMIT
from fusion.gpu_kernels.layouts.base import ceiling_power, floor_power
from fusion.gpu_kernels.products.tilings import Limits
from fusion.gpu_kernels.recipes import Recipe
from fusion.gpu_kernels.source import Call, Source, c_type, sections, wrapping_type

_DIGIT_BITS, _DIGITS, _TEAM = 8, 256, 32
# The keys that a group holds in local memory at once, unless that is too small for them and the counts.
_TILE_BYTES = 16 << 10
_MOST_EACH = 16
# Parts are whole tiles of any group. There are enough for each multiprocessor to take several rounds of them.
_PART_MULTIPLE, _PARTS_PER_UNIT = 4096, 16
_COUNTS_PER_ITEM = 8


class SortJob(NamedTuple):
    """Dense rows in the buffer `source`. The sorted `values`, and their int32 `positions`, go to those buffers.

    Only the lowest `bits` of the keys need to be compared.
    """

    rows: int
    length: int
    dtype: DType
    bits: int
    source: int
    values: int | None
    positions: int | None


def sort_recipe(launch: Launch, limits: Limits) -> Recipe:
    """For a launch whose kernel sorts."""
    (load, sort, _), (source, target) = launch.kernel.instructions, (access.buffer for access in launch.accesses)
    ((rows,), (length,)), results = launch.extents, (None, target) if sort.attribute else (target, None)
    recipe = Recipe()
    add_sort(recipe, SortJob(rows, length, load.dtype, 8 * load.dtype.itemsize, source, *results), limits)
    return recipe


def add_sort(recipe: Recipe, job: SortJob, limits: Limits) -> None:
    """Append the calls that do the job."""
    tile = min(_TILE_BYTES, floor_power(limits.local_bytes * 2 // 3)) // max(4, job.dtype.itemsize)
    if job.length <= tile:
        recipe.skeletons.append(partial(_network, job, tile))
        return
    wanted = most(1, limits.units * _PARTS_PER_UNIT // job.rows)
    part_length = -(-job.length // (wanted * _PART_MULTIPLE)) * _PART_MULTIPLE
    parts, lines, size = -(-job.length // part_length), job.rows * _DIGITS, job.rows * job.length
    table, totals = (recipe.workspace(count * UINT32.itemsize) for count in (lines * parts, lines))
    radix = _Radix(parts, part_length, table, totals, limits)
    # Passes take turns at two buffers, so that the last fills the first of them.
    values = [recipe.workspace(size * job.dtype.itemsize) if each is None else each for each in (job.values, None)]
    positions = [job.positions, None if job.positions is None else recipe.workspace(size * INT32.itemsize)]
    passes, source = int(-(-job.bits // _DIGIT_BITS)), job.source
    for n in range(passes):
        turn = (passes - 1 - n) % 2
        one = job._replace(source=source, values=values[turn], positions=positions[turn])
        shift, source = n * _DIGIT_BITS, values[turn]
        recipe.skeletons += [
            partial(_count, one, radix, shift),
            partial(_offsets, one, radix),
            partial(_move, one, radix, shift, positions[1 - turn]),
        ]


class _Radix(NamedTuple):
    """`table` counts each digit in each part of each row, and `totals` in each row."""

    parts: int
    part_length: int
    table: int
    totals: int
    limits: Limits


def _key_of(dtype: DType) -> tuple[str, int]:
    """The key of the bits `x`, and bits whose key is the greatest."""
    sign = 1 << 8 * dtype.itemsize - 1
    if dtype == BOOL:
        return "(x) != 0", 1
    if dtype.kind == "u":
        return "x", 2 * sign - 1
    if dtype.kind == "i":
        return f"(x) ^ (key){sign}UL", sign - 1
    # The zeros get one key, and so do all NaNs.
    size, middle = f"((x) & (key){sign - 1}UL)", f"(key){sign}UL"
    is_nan = f"{size} > (key){to_bits(np.inf, dtype)}UL"
    return f"{is_nan} ? ~(key)0 : (x) >= {middle} ? {middle} - {size} : {middle} + {size}", sign - 1


def _begin(job: SortJob, group_size: int, shift: int = 0) -> Source:
    source = Source(job.rows * job.length > NARROW_LIMIT)
    fields = {"raw": c_type(unsigned_like(job.dtype)), "key": wrapping_type(job.dtype), "key_of": _key_of(job.dtype)[0]}
    sizes = {"length": source.size("length", job.length), "shift": source.size("shift", shift)}
    source.paste(sections("sorts.cl")["common"], {**fields, **sizes, "group": group_size})
    return source


def _results(source: Source, job: SortJob) -> dict[str, object]:
    fields: dict[str, object] = {}
    for name, buffer in (("values", job.values), ("positions", job.positions)):
        fields |= {name: "" if buffer is None else source.buffer(buffer), f"gives_{name}": int(buffer is not None)}
    return fields


def _network(job: SortJob, tile: int, group_size: int) -> Call:
    source, bits = _begin(job, group_size), (job.length - 1).bit_length()
    source.local_array("keys", wrapping_type(job.dtype), tile)
    source.local_array("places", "ushort", tile)
    together = most(1, min(tile, 4 * group_size) >> bits)
    sizes = {"bits": bits, "rows": job.rows, "rows_together": together}
    fields = {name: source.size(name, value) for name, value in sizes.items()}
    source.paste(
        sections("sorts.cl")["network"], {**fields, "source": source.buffer(job.source), **_results(source, job)}
    )
    return source.finish((), -(-job.rows // together), group_size)


def _begin_part(job: SortJob, radix: _Radix, shift: int, group_size: int) -> Source:
    source = _begin(job, group_size, shift)
    sizes = {"parts": source.size("parts", radix.parts), "part_length": source.size("part_length", radix.part_length)}
    buffers = {"source": source.buffer(job.source), "table": source.buffer(radix.table)}
    source.paste(sections("sorts.cl")["part"], sizes | buffers)
    return source


def _unroll(limits: Limits) -> str:
    """A CPU's compiler takes long over each copy of a barrier."""
    return "" if limits.is_cpu else "#pragma unroll"


def _scan(source: Source, group_size: int) -> str:
    source.local_array("room", "volatile uint", group_size + -(-group_size // _TEAM))
    return source.helper("scan_group", UINT32)


def _count(job: SortJob, radix: _Radix, shift: int, group_size: int) -> Call:
    source = _begin_part(job, radix, shift, group_size)
    source.local_array("counts", "uint", _DIGITS)
    source.paste(sections("sorts.cl")["count"], {"unroll": _unroll(radix.limits)})
    return source.finish((), job.rows * radix.parts, group_size)


def _offsets(job: SortJob, radix: _Radix, group_size: int) -> Call:
    source = Source(job.rows * job.length > NARROW_LIMIT)
    sharers = least(ceiling_power(-(-radix.parts // _COUNTS_PER_ITEM)), group_size)
    sizes = {"sharers": source.size("sharers", sharers), "parts": source.size("parts", radix.parts)}
    buffers = {"table": source.buffer(radix.table), "totals": source.buffer(radix.totals)}
    source.paste(
        sections("sorts.cl")["offsets"], {**sizes, **buffers, "group": group_size, "scan": _scan(source, group_size)}
    )
    return source.finish((), job.rows * _DIGITS * sharers // group_size, group_size)


def _move(job: SortJob, radix: _Radix, shift: int, earlier: int | None, group_size: int) -> Call:
    """`earlier` holds the positions that the pass before has left."""
    source, width = _begin_part(job, radix, shift, group_size), max(4, job.dtype.itemsize)
    counts = -(-group_size // _TEAM) * _DIGITS
    left = radix.limits.local_bytes - UINT32.itemsize * (counts + _DIGITS + 2 * group_size)
    each = min(_MOST_EACH, floor_power(min(_TILE_BYTES, left) // (width * group_size)))
    qualifier = "volatile " if radix.limits.is_cpu else ""
    source.local_array("tile", qualifier + wrapping_type(job.dtype), each * group_size)
    source.local_array("counts", qualifier + "uint", counts)
    source.local_array("shifts", qualifier + "uint", _DIGITS)
    fields = {
        "each": each,
        "last": f"{_key_of(job.dtype)[1]}UL",
        "shift": source.size("shift", shift),
        "totals": source.buffer(radix.totals),
        "earlier": "" if earlier is None else source.buffer(earlier),
        "scan": _scan(source, group_size),
        "rank": source.helper("rank_in_team", UINT32),
        "unroll": _unroll(radix.limits),
    }
    source.paste(sections("sorts.cl")["move"], fields | _results(source, job))
    return source.finish((), job.rows * radix.parts, group_size)
