// The sums of a depthwise convolution, for a column of pixels that starts at (image, y, x, channel). Where the window
// is small, a whole column of its taps is taken at once, and the pixels share the rows of the image that they read.

//# sums
Sum sums[$pixels][$channels], left_sums[$pixels][$channels];
#pragma unroll
for (int pixel = 0; pixel < $pixels; pixel++) {
    #pragma unroll
    for (int c = 0; c < $channels; c++) sums[pixel][c] = left_sums[pixel][c] = 0;
}
left += image * sizes.height * sizes.width * sizes.channels + $input;
right += channel * $channel_stride;
for (offset first_tap = 0; first_tap < $taps_down; first_tap += $taps_at_once) {
    const offset top = y * sizes.stride_y - sizes.padding_y + first_tap * sizes.dilation_y;
    $unroll
    for (offset tap_x = 0; tap_x < $taps_across; tap_x++) {
        const offset column = x * sizes.stride_x - sizes.padding_x + tap_x * sizes.dilation_x;
        $left_Piece pieces[$rows];
        #pragma unroll
        for (int n = 0; n < $rows; n++) {
            const offset row = top + n * $row_step;
            pieces[n] = $left_padding;
            if ((row >= 0) & (row < sizes.height) & (column >= 0) & (column < sizes.width))
                pieces[n] = *(__global const $left_Piece *)(left + (row * sizes.width + column) * sizes.channels);
        }
        #pragma unroll
        for (int tap = 0; tap < $taps_at_once; tap++) {
            const offset at = ((first_tap + tap) * $taps_across + tap_x) * sizes.tap_stride;
            Sum weights[$channels];
            #pragma unroll
            for (int c = 0; c < $channels; c += $right_width) {
                const $right_Piece piece = *(__global const $right_Piece *)(right + at + c * $channel_stride);
                const Sum terms[] = {$right_terms};
                #pragma unroll
                for (int e = 0; e < $right_width; e++) weights[c + e] = terms[e];
            }
            #pragma unroll
            for (int pixel = 0; pixel < $pixels; pixel++) {
                const $left_Piece piece = pieces[pixel * $rows_per_pixel + tap * $rows_per_tap];
                const Sum terms[] = {$left_terms};
                #pragma unroll
                for (int c = 0; c < $channels; c++) {
                    sums[pixel][c] = MULTIPLY_ADD(terms[c], weights[c], sums[pixel][c]);
                    if ($asymmetric) left_sums[pixel][c] += terms[c];
                }
            }
        }
    }
}
