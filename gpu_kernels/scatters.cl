// Writes at indices. The first sections are helpers, as in helpers.cl; the others are the bodies of kernels.

//# add_atomically
// Without 64-bit atomics the halves are added apart. The sum is right once all the additions are done.
#if $bits == 32
void add_atomically_$T(__global uint *cell, uint x) { atomic_add(cell, x); }
#elif defined(cl_khr_int64_base_atomics)
#pragma OPENCL EXTENSION cl_khr_int64_base_atomics : enable
void add_atomically_$T(__global ulong *cell, ulong x) { atom_add(cell, x); }
#else
void add_atomically_$T(__global ulong *cell, ulong x) {
    const uint low = (uint)x, high = (uint)(x >> 32) + (atomic_add((__global uint *)cell, low) + low < low);
    if (high != 0) atomic_add((__global uint *)cell + 1, high);
}
#endif

//# add_halves
void add_halves_$T(__local uint *lows, __local uint *highs, ulong x) {
    const uint low = (uint)x, high = (uint)(x >> 32) + (atomic_add(lows, low) + low < low);
    if (high != 0) atomic_add(highs, high);
}

//# runs
// The offsets of a line have been sorted, so those that are equal form a run. Each has a row of values. A block of
// 32**level positions that lies within one run has been combined beforehand, into a row of `blocks`.
const offset length = $length, width = $width;
__global const $O *offsets = (__global const $O *)$offsets + $line * length;
__global const int *order = (__global const int *)$order + $line * length;
__global const $T *values = (__global const $T *)$values + $line * length * width + $column;
__global $T *blocks = (__global $T *)$blocks + $line * (length >> 4) * width + $column;
#define VALUE(at) values[order[at] * width]
#define COMBINED(a, b) $combined

//# fold
const int level = $level;
const offset size = (offset)1 << 5 * level;
if (offsets[$cell * size] != offsets[($cell + 1) * size - 1]) return;
__global const $T *below = blocks + ($start_below + $cell * 32) * width;
$T total = level == 1 ? VALUE($cell * 32) : below[0];
for (int n = 1; n < 32; n++) {
    const $T x = level == 1 ? VALUE($cell * 32 + n) : below[n * width];
    total = COMBINED(total, x);
}
blocks[($start + $cell) * width] = total;

//# assign
const $O own = offsets[$cell];
if (own >= 0 && ($cell == length - 1 || offsets[$cell + 1] != own)) ((__global $T *)$target)[$address + own] = VALUE($cell);

//# combine
const $O own = offsets[$cell];
if (own < 0 || ($cell > 0 && offsets[$cell - 1] == own)) return;
__global $T *target = (__global $T *)$target + ($address + own);
$T total = *target;
for (offset at = $cell; at < length && offsets[at] == own;) {
    int bits = 0;
    offset start = 0;
    while (bits < 5 * $levels) {
        const offset size = (offset)32 << bits;
        if ((at & (size - 1)) != 0 || size > length - at || offsets[at + size - 1] != own) break;
        start += bits == 0 ? 0 : length >> bits;
        bits += 5;
    }
    const $T x = bits == 0 ? VALUE(at) : blocks[(start + (at >> bits)) * width];
    total = COMBINED(total, x);
    at += (offset)1 << bits;
}
*target = total;
