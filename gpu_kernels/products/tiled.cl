// The parts of a tiled matrix product, which tiled.py puts together. A group walks the depth in steps. In each, its
// items deposit in local memory the pieces that they fetched a step earlier, start to fetch the next, and multiply.
// The finished sums pass through local memory too, so that the epilogue has one form and its stores fill whole lines.
//
// Sections with $name are written once for each operand. Its "side" is the result's rows (left) or columns (right).

//# declare
__local $Held *const ${name}_tile = (__local $Held *)scratch + $tile_start;
$Piece ${name}_pieces[$count];
offset ${name}_base[$count], ${name}_y[$count], ${name}_x[$count];
$declare_blocks
$unroll
for (uint n = 0; n < $count; n++) {
    const uint number = item + n * $group_size;
    // Past the edge the last line is read again, and its sums are never stored.
    const offset side = min(${name}_first + (offset)($piece_side), $last);
    $place
}

//# strided_place
${name}_base[n] = side * $side_stride;
${name}_x[n] = side;

//# strided_locate
const offset at = ${name}_base[n] + $term * $depth_stride;
const bool inside = true;

//# window_place
const offset line = $quotient(side, sizes.result_width_multiplier, sizes.result_width_shift);
const offset image = $quotient(line, sizes.result_height_multiplier, sizes.result_height_shift);
left_y[n] = (line - image * sizes.result_height) * sizes.stride_y - sizes.padding_y;
left_x[n] = (side - line * sizes.result_width) * sizes.stride_x - sizes.padding_x;
left_base[n] = ((image * sizes.height + left_y[n]) * sizes.width + left_x[n]) * sizes.channels;

//# window_locate
const offset tap = $quotient(k, sizes.inputs_multiplier, sizes.inputs_shift);
const offset tap_y = $quotient(tap, sizes.taps_across_multiplier, sizes.taps_across_shift);
const offset down = tap_y * sizes.dilation_y, across = (tap - tap_y * sizes.taps_across) * sizes.dilation_x;
const offset at = left_base[n] + ((down * sizes.width + across) * sizes.channels + k - tap * sizes.inputs);
const offset y = left_y[n] + down, x = left_x[n] + across;
const bool inside = (y >= 0) & (y < sizes.height) & (x >= 0) & (x < sizes.width);

//# fetch
$unroll
for (uint n = 0; n < $count; n++) {
    const uint number = item + n * $group_size;
    const offset k = $start + (offset)($piece_depth);
    $locate
    ${name}_pieces[n] = $padding;
    if (($has_piece) & inside & (k < sizes.depth)) ${name}_pieces[n] = *(__global const $Piece *)($name + at);
    $fetch_blocks
}

//# declare_blocks
float right_scales[$count][$spread];
int right_zeros[$count][$spread];

//# fetch_blocks
const offset block = $quotient(min(k, sizes.depth - 1), sizes.block_size_multiplier, sizes.block_size_shift);
#pragma unroll
for (int e = 0; e < $spread; e++) {
    const offset place = blocks + block * sizes.block_pitch + right_x[n] + e;
    right_scales[n][e] = k < sizes.depth ? scales[place] : 0.0f;
    right_zeros[n][e] = zeros[place];
}

//# deposit
$unroll
for (uint n = 0; n < $count && $has_piece; n++) {
    const uint number = item + n * $group_size;
    const $Piece piece = ${name}_pieces[n];
    __local $Held *const to =
        ${name}_tile + stage * $stage_length + ($piece_side) * $side_step + ($piece_depth) * $depth_step;
    $keep
}

//# keep_piece
*(__local $Piece *)to = piece;

//# keep_quad
*(__local $Quad *)to = ($Quad)($held);

//# keep_apart
const $Held held[] = {$held};
#pragma unroll
for (int e = 0; e < $width; e++) to[e * $element_step] = held[e];

//# vector_start
// Up to eight neighbouring items lie abreast, so that a warp reads at most 128 bytes of each tile at a time.
const uint own_row = item / $abreast % $down * $own_rows;
const uint own_column = (item / ($abreast * $down) % ($across / $abreast) * $abreast + item % $abreast) * $run;
const uint slice = $slices > 1 ? item / ($down * $across) : 0;
uint stage = 0;
$Run sums[$own_rows][$runs];
Sum left_sums[$own_rows];
#pragma unroll
for (int i = 0; i < $own_rows; i++) {
    left_sums[i] = 0;
    #pragma unroll
    for (int j = 0; j < $runs; j++) sums[i][j] = 0;
}

//# vector_multiply
const uint first = slice * ($depth / $slices);
__local const Sum *const lefts = left_tile + stage * $stage_length + first * $left_depth_step + own_row;
__local const Sum *const rights = right_tile + stage * $stage_length + first * $right_depth_step + own_column;
$unroll
for (int k = 0; k < $depth / $slices; k++) {
    $Run b[$runs];
    #pragma unroll
    for (int j = 0; j < $runs; j++) b[j] = *(__local const $Run *)(rights + k * $right_depth_step + j * $across * $run);
    #pragma unroll
    for (int i = 0; i < $own_rows; i += 4) {
        const $Quad quad = *(__local const $Quad *)(lefts + k * $left_depth_step + i);
        const Sum a[] = {quad.s0, quad.s1, quad.s2, quad.s3};
        #pragma unroll
        for (int e = 0; e < 4; e++) {
            if ($asymmetric) left_sums[i + e] += a[e];
            #pragma unroll
            for (int j = 0; j < $runs; j++) sums[i + e][j] = MULTIPLY_ADD(($Run)(a[e]), b[j], sums[i + e][j]);
        }
    }
}

//# vector_hand_over
if (own_row - band < $band) {
    #pragma unroll
    for (int i = 0; i < $own_rows; i++) {
        __local Sum *const line = finished + (slice * $band + own_row - band + i) * $pitch;
        #pragma unroll
        for (int j = 0; j < $runs; j++) *(__local $Run *)(line + own_column + j * $across * $run) = sums[i][j];
        if ($asymmetric && own_column == 0) line[$columns] = left_sums[i];
    }
}

//# tensor_start
// A warp holds its sums in fragments of 16 rows by 8 columns. Of each, a lane has two neighbours in row lane / 4 and
// the two that lie eight rows below.
const uint warp = item / 32, lane = item % 32;
const uint own_row = warp / $across % $down * $own_rows, own_column = warp % $across * $own_columns;
const uint slice = $slices > 1 ? warp / ($down * $across) : 0;
uint stage = 0;
// Integers are multiplied as they are stored. A further row of fragments, by a left operand that is all zero point,
// and a further column, by a right one that is all 1, give what must be taken off.
Sum sums[$own_rows / 16 + 1][$own_columns / 8 + 1][4];
#pragma unroll
for (int i = 0; i <= $own_rows / 16; i++) {
    #pragma unroll
    for (int j = 0; j <= $own_columns / 8; j++) sums[i][j][0] = sums[i][j][1] = sums[i][j][2] = sums[i][j][3] = 0;
}
#if !$quantized
const int left_zero = 0;
#endif
#ifdef HAS_PTX_MMA
// Loads a square of 16 lines: each lane names 16 bytes of it, and receives its own share.
#define LOAD_SQUARE(to, square, side_step, depth_step) \
    if (depth_step == 1) { \
        const uint address = (uint)(size_t)(square + lane % 16 * side_step + lane / 16 * ($fragment_depth / 2)); \
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];" \
                     : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "r"(address) : "memory"); \
    } else { \
        const uint address = (uint)(size_t)(square + (lane / 16 * 8 + lane % 8) * depth_step + (lane & 8)); \
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];" \
                     : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "r"(address) : "memory"); \
    }
#define MULTIPLY_FRAGMENT(sum, a, b0, b1) \
    asm volatile("mma.sync.aligned.$instruction {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
                 : "+$register"(sum[0]), "+$register"(sum[1]), "+$register"(sum[2]), "+$register"(sum[3]) \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
#endif

//# tensor_multiply
#pragma unroll
for (uint step = 0; step < $depth / $slices; step += $fragment_depth) {
    const uint k = slice * ($depth / $slices) + step;
    const uint lefts = stage * $stage_length + own_row * $left_side_step + k * $left_depth_step;
    const uint rights = stage * $stage_length + own_column * $right_side_step + k * $right_depth_step;
#ifdef HAS_PTX_MMA
    uint a[$own_rows / 16 + 1][4], b[$own_columns / 16][4];
    #pragma unroll
    for (int i = 0; i < $own_rows / 16; i++) {
        LOAD_SQUARE(a[i], left_tile + lefts + i * 16 * $left_side_step, $left_side_step, $left_depth_step)
    }
    #pragma unroll
    for (int j = 0; j < $own_columns / 16; j++) {
        LOAD_SQUARE(b[j], right_tile + rights + j * 16 * $right_side_step, $right_side_step, $right_depth_step)
    }
    #pragma unroll
    for (int e = 0; e < 4; e++) a[$own_rows / 16][e] = (uchar)left_zero * 0x01010101u;
    #pragma unroll
    for (int i = 0; i < $own_rows / 16 + $quantized; i++) {
        #pragma unroll
        for (int j = 0; j < $own_columns / 8; j++)
            MULTIPLY_FRAGMENT(sums[i][j], a[i], b[j / 2][j % 2], b[j / 2][j % 2 + 2]);
        const uint ones = 0x01010101u;
        if ($asymmetric) MULTIPLY_FRAGMENT(sums[i][$own_columns / 8], a[i], ones, ones);
    }
#else
    // The same sums without tensor cores, so that any device can check all that surrounds them.
    for (int i = 0; i < $own_rows / 16 + $quantized; i++)
    for (int j = 0; j < $own_columns / 8 + $asymmetric; j++)
    for (int e = 0; e < 4; e++)
    for (int d = 0; d < $fragment_depth; d++) {
        const uint row = i * 16 + e / 2 * 8 + lane / 4, column = j * 8 + lane % 4 * 2 + e % 2;
        Sum a = left_zero, b = 1;
        if (row < $own_rows) a = $widen(left_tile[lefts + row * $left_side_step + d * $left_depth_step]);
        if (column < $own_columns) b = $widen(right_tile[rights + column * $right_side_step + d * $right_depth_step]);
        sums[i][j][e] = MULTIPLY_ADD(a, b, sums[i][j][e]);
    }
#endif
}

//# tensor_hand_over
if (own_row - band < $band) {
    #pragma unroll
    for (int i = 0; i < $own_rows / 8; i++) {
        __local Sum *const line = finished + (slice * $band + own_row - band + i * 8 + lane / 4) * $pitch;
        #pragma unroll
        for (int j = 0; j < $own_columns / 8 + $asymmetric; j++) {
            const int e = i % 2 * 2;
            const $Pair excess = ($Pair)(sums[$own_rows / 16][j][e], sums[$own_rows / 16][j][e + 1]);
            const $Pair pair = ($Pair)(sums[i / 2][j][e], sums[i / 2][j][e + 1]) - excess;
            if (j < $own_columns / 8) *(__local $Pair *)(line + own_column + j * 8 + lane % 4 * 2) = pair;
            else if (own_column == 0 && lane % 4 == 0) line[$columns] = pair.s0;
        }
    }
}

//# patch
const uint patch_row = patch / ($columns / 4) * $patch_rows, patch_column = patch % ($columns / 4) * 4;
const offset row = left_first + band + patch_row, column = right_first + patch_column;
if (row >= sizes.rows || column >= sizes.columns) continue;
$Quad totals[$patch_rows];
Sum left_totals[$patch_rows];
#pragma unroll
for (int i = 0; i < $patch_rows; i++) {
    #pragma unroll
    for (int part = 0; part < $slices; part++) {
        __local const Sum *const line = finished + (part * $band + patch_row + i) * $pitch;
        const $Quad quad = *(__local const $Quad *)(line + patch_column);
        totals[i] = part ? totals[i] + quad : quad;
        if ($asymmetric) left_totals[i] = part ? left_totals[i] + line[$columns] : line[$columns];
    }
}
