// The parts of attention that are alike with and without tensor cores; tiles.py puts them together. A group takes a
// tile of queries past the keys, a tile at a time. Each row keeps its greatest score so far, the total of its weights
// and its sums of values; when the first grows, the other two are scaled down.
//
// An item holds scores[i][j] for ROW(i) and KEY(j) of the tile, and sums[i][j] for ROW(i) and COLUMN(j).

//# start
const uint member = item % $across;
Sum peaks[$own_rows], totals[$own_rows], sums[$own_rows][$own_columns];
$unroll
for (int i = 0; i < $own_rows; i++) {
    peaks[i] = -INFINITY;
    totals[i] = 0;
    $unroll
    for (int j = 0; j < $own_columns; j++) sums[i][j] = 0;
}
#define GREATER(a, b) fmax(a, b)
// Where a row of NaN stands for zeros, only its total may learn of a NaN.
#define CLEARED(factor) ($is_cleared && isnan(factor) ? 0 : factor)
#define PLUS(a, b) ((a) + (b))
// Gives each of the items that share a row the combination of all their values.
#if EXCHANGE_REACH >= $across
#define SHARE(values, COMBINE) \
    _Pragma("unroll") for (int reach = 1; reach < $across; reach *= 2) \
    _Pragma("unroll") for (int i = 0; i < $own_rows; i++) { \
        const Sum other = as_$Sum(exchange_$Bits(as_$Bits(values[i]), reach)); \
        values[i] = COMBINE(values[i], other); \
    }
#else
__local Sum exchanged[$own_rows][$group_size];
#define SHARE(values, COMBINE) \
    barrier(CLK_LOCAL_MEM_FENCE); \
    for (int i = 0; i < $own_rows; i++) exchanged[i][item] = values[i]; \
    barrier(CLK_LOCAL_MEM_FENCE); \
    for (int i = 0; i < $own_rows; i++) { \
        values[i] = exchanged[i][item - member]; \
        for (int other = 1; other < $across; other++) values[i] = COMBINE(values[i], exchanged[i][item - member + other]); \
    }
#endif

//# reach
// Keys that no row of the tile sees are left out, unless their weights of 0 would meet a value that is not finite.
__local uint is_spoiled;
const offset reach = clamp(first_row + $rows + sizes.diagonal, (offset)0, sizes.keys);
uint spoiled = 0;
if (item == 0) is_spoiled = 0;
barrier(CLK_LOCAL_MEM_FENCE);
$search
if (spoiled) atomic_or(&is_spoiled, 1);
barrier(CLK_LOCAL_MEM_FENCE);
const offset end = is_spoiled ? sizes.keys : reach;

//# weigh
if (start + $keys > sizes.keys) {
    $unroll
    for (int j = 0; j < $own_keys; j++) {
        $unroll
        for (int i = 0; i < $own_rows; i++) scores[i][j] = start + KEY(j) < sizes.keys ? scores[i][j] : -INFINITY;
    }
}
// A NaN is lost among the greatest, but shows in the total.
Sum greatest[$own_rows];
$unroll
for (int i = 0; i < $own_rows; i++) {
    greatest[i] = peaks[i];
    $unroll
    for (int j = 0; j < $own_keys; j++) greatest[i] = GREATER(greatest[i], scores[i][j]);
}
SHARE(greatest, GREATER)
$unroll
for (int i = 0; i < $own_rows; i++) {
    const Sum shift = greatest[i] == -INFINITY ? 0 : greatest[i], decay = EXP(peaks[i] - shift);
    Sum total = 0;
    $unroll
    for (int j = 0; j < $own_keys; j++) {
        const Sum weight = EXP(scores[i][j] - shift);
        total += weight;
        scores[i][j] = CLEARED(weight);
    }
    peaks[i] = greatest[i];
    totals[i] = totals[i] * decay + total;
    $unroll
    for (int j = 0; j < $own_columns; j++) sums[i][j] *= CLEARED(decay);
}

//# divide
SHARE(totals, PLUS)
$unroll
for (int i = 0; i < $own_rows; i++) {
    const Sum unit = $is_shifted ? 1 : EXP(peaks[i]);
    totals[i] = $is_cleared && !(totals[i] > 0) ? 0 : unit / (totals[i] * unit);
}
