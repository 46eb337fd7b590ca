// Stable sorting. The first sections are helpers, as in helpers.cl; the others are the bodies of kernels.
// A team is 32 neighbouring items, or the whole of a smaller group. With PTX it is a warp, which needs no barriers.
// Without `volatile`, PoCL 7 moves a load from local memory past a barrier, to where its value is used.

//# scan_group
// The sum of `x` over the items before this one. All items must ask, and `room` has a word for each and for each team.
uint scan_group_uint(uint x, volatile __local uint *room, const int group) {
    const int item = get_local_id(0), size = min(group, 32), lane = item % size, team = item / size;
    uint sum = x;
#ifdef HAS_PTX_SHUFFLE
    if (size == 32) {
#pragma unroll
        for (int reach = 1; reach < 32; reach *= 2) {
            uint other;
            asm volatile("shfl.sync.up.b32 %0, %1, %2, 0, -1;" : "=r"(other) : "r"(sum), "r"(reach));
            if (lane >= reach) sum += other;
        }
    } else
#endif
    {
        room[item] = x;
        barrier(CLK_LOCAL_MEM_FENCE);
        for (int n = item - lane; n < item; n++) sum += room[n];
    }
    if (lane == size - 1) room[group + team] = sum;
    barrier(CLK_LOCAL_MEM_FENCE);
    for (int n = 0; n < group / size; n++) sum += n < team ? room[group + n] : 0;
    barrier(CLK_LOCAL_MEM_FENCE);
    return sum - x;
}

//# rank_in_team
// How many of the team's elements with this digit came before this one. `counts` are the team's own, and are kept up.
uint rank_in_team_uint(uint digit, volatile __local uint *counts, volatile __local uint *room, const int group) {
    const int item = get_local_id(0), size = min(group, 32), lane = item % size;
#ifdef HAS_PTX_SHUFFLE
    if (size == 32) {
        uint peers = ~0u;
#pragma unroll
        for (int bit = 0; bit < 8; bit++) {
            uint alike;
            asm volatile("{ .reg .pred p; setp.ne.u32 p, %1, 0; vote.sync.ballot.b32 %0, p, -1; @!p not.b32 %0, %0; }"
                         : "=r"(alike) : "r"(digit & (1u << bit)));
            peers &= alike;
        }
        const uint earlier = counts[digit], lower = popcount(peers & ((1u << lane) - 1));
        asm volatile("bar.warp.sync -1;" ::: "memory");
        if (lower == 0) counts[digit] = earlier + popcount(peers);
        asm volatile("bar.warp.sync -1;" ::: "memory");
        return earlier + lower;
    }
#endif
    room[item] = digit;
    barrier(CLK_LOCAL_MEM_FENCE);
    uint peers = 0, lower = 0;
    for (int n = 0; n < size; n++) {
        const uint is_alike = room[item - lane + n] == digit;
        peers += is_alike;
        lower += is_alike & (n < lane);
    }
    const uint earlier = counts[digit];
    barrier(CLK_LOCAL_MEM_FENCE);
    if (lower == 0) counts[digit] = earlier + peers;
    return earlier + lower;
}

//# common
// Elements move as their bits, of type `raw`. The order is that of their keys, as unsigned numbers.
typedef $raw raw;
typedef $key key;
#define KEY(x) ((key)($key_of))
#define DIGIT(x) ((uint)(KEY(x) >> $shift) & 255)
#define GROUP $group
const int item = get_local_id(0);
const offset length = $length;

//# network
// Short rows are padded to a power of two, and a group sorts as many of them as fit, by Batcher's bitonic network.
const int bits = $bits, padded = 1 << bits;
const offset first = (offset)get_group_id(0) * $rows_together;
const int count = (int)min($rows - first, $rows_together) << bits;
__global const raw *source = (__global const raw *)$source + first * length;
for (int n = item; n < count; n += GROUP) {
    const int place = n & (padded - 1);
    const raw x = place < length ? source[(n >> bits) * length + place] : 0;
    keys[n] = place < length ? KEY(x) : ~(key)0;
    places[n] = place;
}
for (int size = 2; size <= padded; size *= 2) {
    for (int gap = size / 2; gap > 0; gap /= 2) {
        barrier(CLK_LOCAL_MEM_FENCE);
        for (int n = item; n < count / 2; n += GROUP) {
            const int low = 2 * n - (n & (gap - 1)), high = low ^ (2 * gap == size ? size - 1 : gap);
            const key a = keys[low], b = keys[high];
            const ushort from_a = places[low], from_b = places[high];
            if (a > b || (a == b && from_a > from_b)) {
                keys[low] = b, keys[high] = a;
                places[low] = from_b, places[high] = from_a;
            }
        }
    }
}
barrier(CLK_LOCAL_MEM_FENCE);
for (int n = item; n < count; n += GROUP) {
    const offset row = (n >> bits) * length, to = first * length + row + (n & (padded - 1));
    if ((n & (padded - 1)) < length) {
#if $gives_values
        ((__global raw *)$values)[to] = source[row + places[n]];
#endif
#if $gives_positions
        ((__global int *)$positions)[to] = places[n];
#endif
    }
}

//# part
// A long row is sorted by one digit after another. A group takes a part of it.
const offset parts = $parts, row = get_group_id(0) / parts, part = get_group_id(0) % parts;
const offset begin = part * $part_length, end = min(begin + $part_length, length);
__global const raw *source = (__global const raw *)$source + row * length;
__global uint *table = (__global uint *)$table + row * 256 * parts + part;

//# count
for (int digit = item; digit < 256; digit += GROUP) counts[digit] = 0;
barrier(CLK_LOCAL_MEM_FENCE);
for (offset at = begin + item; at < end; at += 8 * GROUP) {
    raw x[8];
    $unroll
    for (int k = 0; k < 8; k++) x[k] = at + k * GROUP < end ? source[at + k * GROUP] : 0;
    $unroll
    for (int k = 0; k < 8; k++) if (at + k * GROUP < end) atomic_add(&counts[DIGIT(x[k])], 1u);
}
barrier(CLK_LOCAL_MEM_FENCE);
for (int digit = item; digit < 256; digit += GROUP) table[digit * parts] = counts[digit];

//# offsets
// A line of the table has the counts of one digit in each part of a row. They become the sums of those before them.
const int item = get_local_id(0), sharers = min((int)$sharers, $group), member = item % sharers;
const offset line = (offset)get_group_id(0) * ($group / sharers) + item / sharers, parts = $parts;
const offset each = (parts + sharers - 1) / sharers, begin = member * each, end = min(begin + each, parts);
__global uint *table = (__global uint *)$table + line * parts;
uint own = 0;
for (offset n = begin; n < end; n++) own += table[n];
uint sum = $scan(own, room, $group);
room[item] = sum;
barrier(CLK_LOCAL_MEM_FENCE);
sum -= room[item - member];
for (offset n = begin; n < end; n++) {
    const uint count = table[n];
    table[n] = sum;
    sum += count;
}
if (member == sharers - 1) ((__global uint *)$totals)[line] = sum;

//# move
// A tile is put in order in local memory, so that the elements of each digit leave it side by side.
#define EACH $each
#define TEAM (GROUP < 32 ? GROUP : 32)
#define TEAMS (GROUP / TEAM)
#define DIGITS (256 / GROUP)
volatile __local uint *own_counts = counts + item / TEAM * 256;
__global const uint *totals = (__global const uint *)$totals + row * 256 + item * DIGITS;
uint next[DIGITS], sum = 0;  // where the next element with each of this item's digits goes
for (int d = 0; d < DIGITS; d++) sum += totals[d];
sum = $scan(sum, room, GROUP);
for (int d = 0; d < DIGITS; d++) {
    next[d] = sum + table[(item * DIGITS + d) * parts];
    sum += totals[d];
}
for (offset start = begin; start < end; start += GROUP * EACH) {
    const offset first = start + item / TEAM * (TEAM * EACH) + item % TEAM;
    raw x[EACH];
    uint rank[EACH];
    $unroll
    for (int k = 0; k < EACH; k++) x[k] = first + k * TEAM < end ? source[first + k * TEAM] : (raw)$last;
    for (int n = 0; n < TEAMS * DIGITS; n++) counts[n * GROUP + item] = 0;
    barrier(CLK_LOCAL_MEM_FENCE);
    $unroll
    for (int k = 0; k < EACH; k++) rank[k] = $rank(DIGIT(x[k]), own_counts, room, GROUP);
    barrier(CLK_LOCAL_MEM_FENCE);
    uint total = 0;
    for (int d = 0; d < DIGITS; d++) for (int n = 0; n < TEAMS; n++) total += counts[n * 256 + item * DIGITS + d];
    uint at = $scan(total, room, GROUP);
    for (int d = 0; d < DIGITS; d++) {
        const int digit = item * DIGITS + d;
        shifts[digit] = next[d] - at;
        for (int n = 0; n < TEAMS; n++) {
            const uint count = counts[n * 256 + digit];
            counts[n * 256 + digit] = at;
            at += count;
            next[d] += count;
        }
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    $unroll
    for (int k = 0; k < EACH; k++) {
        rank[k] += own_counts[DIGIT(x[k])];
        tile[rank[k]] = x[k];
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    uint to[EACH];
    $unroll
    for (int k = 0; k < EACH; k++) {
        const int n = k * GROUP + item;
        const raw y = (raw)tile[n];
        to[k] = shifts[DIGIT(y)] + n;
        if (start + n < end) ((__global raw *)$values + row * length)[to[k]] = y;
    }
#if $gives_positions
    barrier(CLK_LOCAL_MEM_FENCE);
    $unroll
    for (int k = 0; k < EACH; k++) {
        const offset from = first + k * TEAM;
        tile[rank[k]] = $shift == 0 || from >= end ? from : ((__global const int *)$earlier + row * length)[from];
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    $unroll
    for (int k = 0; k < EACH; k++) {
        const int n = k * GROUP + item;
        if (start + n < end) ((__global int *)$positions + row * length)[to[k]] = (int)tile[n];
    }
#endif
}
