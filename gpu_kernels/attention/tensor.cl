// The two products of attention on tensor cores. The queries stay in registers, and so do the weights: two fragments
// of sums, rounded to float16, are one of a left operand. The values arrive while the keys are multiplied, and the
// next keys while the values are.
//
// Each instruction has a twin that passes the same registers between the lanes, so that any device can check the rest.

//# declare
const uint lane = item % 32;
#define ROW(i) (offset)(item / 32 * $own_rows * 8 + (i) * 8 + lane / 4)
#define KEY(j) (offset)((j) / 2 * 8 + lane % 4 * 2 + (j) % 2)
#define COLUMN KEY
__local ushort *const key_tile = (__local ushort *)scratch, *const value_tile = key_tile + $keys * ($depth + 8);
// Where each lane's 16 bytes of a square of 16 lines begin.
#define ALONG_TERMS(lane, pitch) ((lane) % 16 * (pitch) + (lane) / 16 * 8)
#define ACROSS_TERMS(lane, pitch) (((lane) / 16 * 8 + (lane) % 8) * (pitch) + ((lane) & 8))
#ifdef HAS_PTX_MMA
#define COPY_PIECE(to, from, is_inside) \
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" \
                 :: "r"((uint)(size_t)(to)), "l"((ulong)(from)), "r"((is_inside) ? 16 : 0) : "memory")
#define AWAIT_COPIES asm volatile("cp.async.wait_all;" ::: "memory")
#define LOAD_SQUARE(to, turn, address) \
    asm volatile("ldmatrix.sync.aligned.m8n8.x4" turn ".shared.b16 {%0, %1, %2, %3}, [%4];" \
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "r"((uint)(size_t)(address)) : "memory")
#define LOAD_KEYS(to, square, pitch) LOAD_SQUARE(to, "", square + ALONG_TERMS(lane, pitch))
#define LOAD_VALUES(to, square, pitch) LOAD_SQUARE(to, ".trans", square + ACROSS_TERMS(lane, pitch))
#define MULTIPLY_FRAGMENT(c, i, j, a, b0, b1) \
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 " \
                 "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
                 : "+f"(c[i][j]), "+f"(c[i][j + 1]), "+f"(c[i + 1][j]), "+f"(c[i + 1][j + 1]) \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
#define ROUND_PAIR(to, low, high) asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(to) : "f"(high), "f"(low))
#else
#define COPY_PIECE(to, from, is_inside) \
    *(__local uint4 *)(to) = (is_inside) ? *(__global const uint4 *)(from) : (uint4)(0)
#define AWAIT_COPIES
#define LOAD_KEYS(to, square, pitch) \
    for (int m = 0; m < 4; m++) { \
        __local const ushort *const line = square + ALONG_TERMS(m * 8 + lane / 4, pitch); \
        to[m] = upsample(line[lane % 4 * 2 + 1], line[lane % 4 * 2]); \
    }
#define LOAD_VALUES(to, square, pitch) \
    for (int m = 0; m < 4; m++) \
        to[m] = upsample((square)[ACROSS_TERMS(m * 8 + lane % 4 * 2 + 1, pitch) + lane / 4], \
                         (square)[ACROSS_TERMS(m * 8 + lane % 4 * 2, pitch) + lane / 4])
__local uint registers[$group_size][6];
#define TERM(line, number, k) \
    $widen_value((ushort)(registers[item - lane + (line) * 4 + (k) % 8 / 2][number] >> (k) % 2 * 16))
#define MULTIPLY_FRAGMENT(c, i, j, a, b0, b1) { \
    barrier(CLK_LOCAL_MEM_FENCE); \
    for (int m = 0; m < 6; m++) registers[item][m] = m < 4 ? a[m] : m == 4 ? b0 : b1; \
    barrier(CLK_LOCAL_MEM_FENCE); \
    for (int e = 0; e < 4; e++) for (int d = 0; d < 16; d++) \
        c[i + e / 2][j + e % 2] += TERM(lane / 4, e / 2 + d / 8 * 2, d) * TERM(lane % 4 * 2 + e % 2, 4 + d / 8, d); \
}
#define ROUND_PAIR(to, low, high) to = upsample($narrow(high), $narrow(low))
#endif
#define EXP $rough_exp
// Beyond the last key and the last term a tile holds zeros.
#define COPY_TILE(tile, from, stride, length, padded, first) \
    _Pragma("unroll") for (uint n = 0; n < ($keys * padded / 8 + $group_size - 1) / $group_size; n++) { \
        const uint number = item + n * $group_size, line = number / (padded / 8), along = number % (padded / 8) * 8; \
        const bool is_inside = (first + (offset)line < sizes.keys) & ((offset)along < length); \
        const offset at = is_inside ? (first + (offset)line) * stride + (offset)along : 0; \
        if ($keys * padded / 8 % $group_size == 0 || line < $keys) \
            COPY_PIECE(tile + line * (padded + 8) + along, from + at, is_inside); \
    }

//# search
#pragma unroll 4
for (offset key = reach + item / 4; key < sizes.keys; key += $group_size / 4) {
    #pragma unroll
    for (int n = 0; n < ($columns + 31) / 32; n++) {
        const offset column = min((offset)(n * 32 + member * 8), sizes.columns - 8);
        // An exponent of all ones carries into the sign.
        const uint4 signs = (*(__global const uint4 *)(values + key * $values_stride + column) & 0x7c007c00u) + 0x04000400u;
        spoiled |= (signs.s0 | signs.s1 | signs.s2 | signs.s3) & 0x80008000u;
    }
}

//# begin
COPY_TILE(key_tile, keys, $keys_step, sizes.depth, $depth, 0)
uint own_queries[$own_rows / 2][$depth / 16][4];
$unroll
for (int i = 0; i < $own_rows; i++) {
    __global const ushort *const line = queries + min(first_row + ROW(i), sizes.rows - 1) * $queries_stride;
    $unroll
    for (int k = 0; k < $depth / 8; k++) {
        const offset term = k * 8 + lane % 4 * 2;
        own_queries[i / 2][k / 2][i % 2 + k % 2 * 2] = term < sizes.depth ? *(__global const uint *)(line + term) : 0;
    }
}

//# score
AWAIT_COPIES;
barrier(CLK_LOCAL_MEM_FENCE);
COPY_TILE(value_tile, values, $values_stride, sizes.columns, $columns, start)
$unroll
for (int k = 0; k < $depth / 16; k++) {
    $unroll
    for (int j = 0; j < $keys / 16; j++) {
        uint b[4];
        LOAD_KEYS(b, key_tile + j * 16 * ($depth + 8) + k * 16, $depth + 8);
        $unroll
        for (int n = 0; n < $own_rows; n++)
            MULTIPLY_FRAGMENT(products, n / 2 * 2, j * 4 + n % 2 * 2, own_queries[n / 2][k], b[n % 2], b[n % 2 + 2]);
    }
}
AWAIT_COPIES;
barrier(CLK_LOCAL_MEM_FENCE);
COPY_TILE(key_tile, keys, $keys_step, sizes.depth, $depth, start + $keys)

//# add_values
$unroll
for (int k = 0; k < $keys / 16; k++) {
    uint weights[$own_rows / 2][4];
    $unroll
    for (int n = 0; n < 2 * $own_rows; n++) {
        const int i = n / 2, j = k * 4 + n % 2 * 2;
        ROUND_PAIR(weights[i / 2][i % 2 + n % 2 * 2], scores[i][j], scores[i][j + 1]);
    }
    $unroll
    for (int j = 0; j < $columns / 16; j++) {
        uint b[4];
        LOAD_VALUES(b, value_tile + k * 16 * ($columns + 8) + j * 16, $columns + 8);
        $unroll
        for (int n = 0; n < $own_rows; n++)
            MULTIPLY_FRAGMENT(sums, n / 2 * 2, j * 4 + n % 2 * 2, weights[n / 2], b[n % 2], b[n % 2 + 2]);
    }
}

//# end
AWAIT_COPIES;
