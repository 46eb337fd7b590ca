// The walk along the depth on Hopper's tensor cores, which four warps drive together. These read whole tiles from local
// memory and work in the background, as do the copies that fill the tiles some steps ahead. The sums lie in the lanes
// as those of tiled.cl's fragments do, so its sections begin and end the kernel.
//
// Each instruction has a twin, so that any device can check the rest. hopper.py says why some have a mark.

//# declare
#ifdef HAS_PTX_WARPGROUPS
ulong scratch_address = 0;
asm volatile("$mark{ .shared .align 1024 .b8 room[$size]; mov.u64 %0, room; }" : "+l"(scratch_address));
__local uint4 *const scratch = (__local uint4 *)scratch_address;
#else
__local uint16 scratch[$size / 64];
#endif

//# start
// A tile is lines of 128 bytes: one for each row or column of the result, or for each term in panels of 64 of those.
// Within a line, the pieces of 16 bytes change places, so that eight lines have theirs in different banks.
#define SHUFFLED(byte) ((byte) ^ ((byte) >> 3 & 0x70))
#define BYTE_IN(is_turned, side, k) \
    (is_turned ? ((side) / 64 * 64 + (k)) * 128 + (side) % 64 * 2 : (side) * 128 + (k) * (128 / $depth))
#define PLACE_IN(tile, is_turned, stage, side, k) \
    ((__local uchar *)(tile + (stage) * $stage_length) + SHUFFLED(BYTE_IN(is_turned, side, k)))
#ifdef HAS_PTX_WARPGROUPS
#define COPY_PIECE(to, from, is_inside) \
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" \
                 :: "r"((uint)(size_t)(to)), "l"((ulong)(from)), "r"((is_inside) ? 16 : 0) : "memory")
#define ORDER(instruction) asm volatile(instruction ";" ::: "memory")
// Where a tile starts, the distances between its panels and between its runs of eight lines, and its shuffle.
#define DESCRIBE(tile, is_turned, side, k) \
    upsample(1u << 30 | 1024 / 16, \
             (8192u / 16 << 16) + ((uint)(size_t)(tile + stage * $stage_length) + BYTE_IN(is_turned, side, k)) / 16)
#else
#define COPY_PIECE(to, from, is_inside) \
    *(__local uint4 *)(to) = (is_inside) ? *(__global const uint4 *)(from) : (uint4)(0)
#define ORDER(instruction)
#endif
// The bytes of some lines, each added up.
uint line_totals[($rows + $columns + $group_size - 1) / $group_size] = {0};

//# copy
$unroll
for (uint n = 0; n < $count; n++) {
    const uint number = item + n * $group_size;
    const offset k = $start + (offset)($piece_depth);
    $locate
    __local uchar *const to = PLACE_IN(${name}_tile, $is_turned, $stage, $piece_side, $piece_depth);
    // Were the last line read again past the edge, all groups would wait for that one place in the cache.
    const bool is_inside = inside & (k < sizes.depth) & (${name}_first + (offset)($piece_side) <= $last);
    if ($pads_with_zeros || is_inside) COPY_PIECE(to, $name + at, is_inside);
    else *(__local uint4 *)to = $padding;
}

//# multiply
// The copies of this step are done. So are the products that read the stage which is filled next.
ORDER("cp.async.wait_group $copies_under_way");
ORDER("fence.proxy.async.shared::cta");
barrier(CLK_LOCAL_MEM_FENCE);
#ifdef HAS_PTX_WARPGROUPS
ORDER("${mark}wgmma.fence.sync.aligned");
#pragma unroll
for (uint k = 0; k < $depth; k += $fragment_depth) {
    const ulong a = DESCRIBE(left_tile, $left_is_turned, warp / 4 * 64, k);
    const ulong b = DESCRIBE(right_tile, $right_is_turned, 0, k);
    asm volatile("${mark}wgmma.mma_async.sync.aligned.$whole_instruction;" : $own_sums : "l"(a), "l"(b) : "memory");
}
ORDER("${mark}wgmma.commit_group.sync.aligned");
#else
for (int j = 0; j < $columns / 8; j++)
for (int e = 0; e < 4; e++)
for (int k = 0; k < $depth; k++) {
    const uint row = own_row + e / 2 * 8 + lane / 4, column = j * 8 + lane % 4 * 2 + e % 2;
    const Sum a = $widen(*(__local $Left *)PLACE_IN(left_tile, $left_is_turned, stage, row, k));
    const Sum b = $widen(*(__local $Right *)PLACE_IN(right_tile, $right_is_turned, stage, column, k));
    sums[0][j][e] = MULTIPLY_ADD(a, b, sums[0][j][e]);
}
#endif

//# add_lines
// Signed bytes are moved up by 128, and two are added at a time.
$unroll
for (uint n = 0; n * $group_size < $columns + $asymmetric * $rows; n++) {
    const uint line = item + n * $group_size;
    if (line >= $columns + $asymmetric * $rows) break;
    const uint raised = line < $columns ? $right_raised : $left_raised;
    __local const uint4 *const pieces =
        (__local uint4 *)(left_tile + stage * $stage_length) + (line < $columns ? $rows + line : line - $columns) * 8;
    uint4 pairs = 0;
    $unroll
    for (uint e = 0; e < 8; e++) {
        const uint4 piece = pieces[e ^ item % 8] ^ raised * 0x01010101u;
        pairs += (piece & 0x00ff00ffu) + (piece >> 8 & 0x00ff00ffu);
    }
    const uint pair = pairs.s0 + pairs.s1 + pairs.s2 + pairs.s3;
    line_totals[n] += (pair & 0xffff) + (pair >> 16) - (raised + (line < $columns ? 0 : left_zero)) * 128;
}

//# advance
ORDER("${mark}wgmma.wait_group.sync.aligned $products_under_way");
stage = stage + 1 < $stages ? stage + 1 : 0;

//# end
ORDER("${mark}wgmma.wait_group.sync.aligned 0");
#ifdef HAS_PTX_WARPGROUPS
asm volatile("" : $own_sums :: "memory");
#endif

//# take_off_zero_points
// The totals of the columns give what the left zero point has added. Those of the rows go to the further column.
barrier(CLK_LOCAL_MEM_FENCE);
__local uint *const shared_totals = (__local uint *)scratch;
$unroll
for (uint n = 0; n * $group_size < $columns + $rows; n++) shared_totals[item + n * $group_size] = line_totals[n];
barrier(CLK_LOCAL_MEM_FENCE);
$unroll
for (int j = 0; j < $columns / 8; j++) {
    $unroll
    for (int e = 0; e < 4; e++) sums[0][j][e] -= left_zero * shared_totals[j * 8 + lane % 4 * 2 + e % 2];
}
$unroll
for (int e = 0; e < 4; e++) sums[0][$columns / 8][e] = shared_totals[$columns + own_row + e / 2 * 8 + lane / 4];
