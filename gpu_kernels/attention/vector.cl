// The two products of attention without tensor cores. Their operands pass through local memory a chunk of terms at a
// time, and so do the weights, since the items that share a row each need all of them.

//# declare
#define ROW(i) (offset)(item / $across * $own_rows + (i))
#define KEY(j) (offset)(((j) / 4 * $across + item % $across) * 4 + (j) % 4)
#define COLUMN KEY
#define EXP $exp
#define READ_QUAD(Quad, to, n, from) { \
    const Quad quad = *(__local const Quad *)(from); \
    to[n] = quad.s0, to[n + 1] = quad.s1, to[n + 2] = quad.s2, to[n + 3] = quad.s3; \
}
__local Product *const query_tile = (__local Product *)scratch, *const key_tile = query_tile + $chunk * ($rows + 4);
__local Sum *const value_tile = (__local Sum *)scratch, *const weight_tile = value_tile + $chunk_length;

//# search
for (offset key = reach + item / $across; key < sizes.keys; key += $group_size / $across) {
    for (offset column = member; column < sizes.columns; column += $across)
        spoiled |= !isfinite($widen_value(values[key * $values_stride + column * $values_step]));
}

//# begin

//# deposit
// Past the edge the last line is read again, and its results are never used.
$unroll
for (uint n = 0; n < ($chunk * $side + $group_size - 1) / $group_size; n++) {
    const uint number = item + n * $group_size;
    const uint along = $is_along_terms ? number % $chunk : number / $side;
    const uint line = $is_along_terms ? number / $chunk : number % $side;
    const offset at = min($first + (offset)line, $lines - 1) * $line_stride, term = $done + (offset)along;
    if ($chunk * $side % $group_size == 0 || number < $chunk * $side)
        $tile[along * $pitch + line] = term < $terms ? $widen($name[at + term * $term_stride]) : 0;
}

//# multiply
$unroll
for (int k = 0; k < $chunk; k++) {
    $T lefts[$own_rows], rights[$own];
    #pragma unroll
    for (int i = 0; i < $own_rows; i += 4) READ_QUAD($Quad, lefts, i, $left + k * ($rows + 4) + ROW(i))
    #pragma unroll
    for (int j = 0; j < $own; j += 4) READ_QUAD($Quad, rights, j, $tile + k * $pitch + KEY(j))
    #pragma unroll
    for (int i = 0; i < $own_rows; i++) {
        #pragma unroll
        for (int j = 0; j < $own; j++) $into[i][j] = MULTIPLY_ADD(lefts[i], rights[j], $into[i][j]);
    }
}

//# score
for (offset done = 0; done < sizes.depth; done += $chunk) {
    barrier(CLK_LOCAL_MEM_FENCE);
    $deposit_queries
    $deposit_keys
    barrier(CLK_LOCAL_MEM_FENCE);
    $multiply_keys
}

//# add_values
$unroll
for (int j = 0; j < $own_keys; j++) {
    $unroll
    for (int i = 0; i < $own_rows; i += 4) {
        const ${Sum}4 quad = (${Sum}4)(scores[i][j], scores[i + 1][j], scores[i + 2][j], scores[i + 3][j]);
        *(__local ${Sum}4 *)(weight_tile + KEY(j) * ($rows + 4) + ROW(i)) = quad;
    }
}
#pragma unroll 1
for (offset done = 0; done < $keys; done += $chunk) {
    barrier(CLK_LOCAL_MEM_FENCE);
    $deposit_values
    barrier(CLK_LOCAL_MEM_FENCE);
    $multiply_values
}

//# end
