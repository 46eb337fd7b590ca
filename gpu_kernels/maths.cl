// Transcendental functions that OpenCL lacks, or that are quicker than the built-ins. Sections are as in helpers.cl.

//# wave
// sin or cos in float64, within 2 ULP in a sweep: the Taylor series of sin, after taking out half turns. It needs no
// table and no conversion to an integer. On an H200 the haversine formula took 0.91 ms with it, and 1.10 with the
// built-ins.
double wave_$T(double x, bool cosine) {
    const double size = fabs(x);
    if (!(size < 1e9)) return @within(cosine ? cos(x) : sin(x), -1, 1);
    // Adding this rounds to a whole number, which is left in the low bits.
    const double rounder = 0x1.8p52;
    const double rounded = cosine ? fma(size, M_1_PI, 0.5) + rounder : fma(size, M_1_PI, rounder);
    const double half_turns = cosine ? (rounded - rounder) - 0.5 : rounded - rounder;
    double rest = fma(-half_turns, M_PI, size);
    rest = fma(-half_turns, 1.2246467991473532e-16, rest);  // pi, in three parts
    rest = fma(-half_turns, -2.9947698097183397e-33, rest);
    const double square = rest * rest;
    double series = 1.0 / 51090942171709440000.0;
    series = fma(series, square, -1.0 / 121645100408832000.0);
    series = fma(series, square, 1.0 / 355687428096000.0);
    series = fma(series, square, -1.0 / 1307674368000.0);
    series = fma(series, square, 1.0 / 6227020800.0);
    series = fma(series, square, -1.0 / 39916800.0);
    series = fma(series, square, 1.0 / 362880.0);
    series = fma(series, square, -1.0 / 5040.0);
    series = fma(series, square, 1.0 / 120.0);
    series = fma(series, square, -1.0 / 6.0);
    const double value = fma(rest * square, series, rest);
    const ulong sign = (as_ulong(rounded) << 63) ^ (cosine ? 0 : as_ulong(x) & (1UL << 63));
    return as_double(as_ulong(fabs(value) < 1 ? value : copysign(1.0, value)) ^ sign);
}

//# expit
$T expit_$T($T x) {
    const $T small = @within(@exact_exp(-fabs(x)), 0, 1);
    return (x < 0 ? small : 1) / (1 + small);
}

//# reciprocal
// Of a number of moderate size, within 1 ULP.
$T reciprocal_$T($T x) {
#ifdef HAS_PTX_RECIPROCAL
    $T rough;
#if $bits == 32
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(rough) : "f"(x));
#else
    asm("rcp.approx.ftz.f64 %0, %1;" : "=d"(rough) : "d"(x));
#endif
    const $T error = fma(-x, rough, ($T)1);
    return fma($bits == 32 ? error : fma(error, error, error), rough, rough);
#else
    return 1 / x;
#endif
}

//# gaussian
// exp(-decay * x**2) / (1 + slope * x), over `scale`, which keeps it from underflow. What a tail has beside that is a
// polynomial in `fraction`. Having no branch, this lets the lanes of an item overlap and share their coefficients.
$T gaussian_$T($T x, $T decay, $T slope, $T *fraction, $T *scale) {
    // Adding this rounds to a whole number, which is left in the low bits.
    const $T rounder = $bits == 32 ? 0x1.8p23$f : 0x1.8p52$f;
    const $T ln2 = 0.693147180559945309417$f, ln2_low = $bits == 32 ? -1.90465430e-9$f : 2.3190468138462996e-17$f;
    const $T decayed = x * -decay, power = decayed * x, power_low = fma(decayed, x, -power);
    const $T rounded = fma(power, 1.44269504088896340736$f, rounder), doublings = rounded - rounder;
    const $T rest = fma(doublings, -ln2, power) + fma(doublings, -ln2_low, power_low);
    const $T excess = fma(rest * rest, @expm1_fit(rest), rest);
    const $T pivoted = x + @tail_pivot, divisor = fma(x, slope, ($T)1), inverse = @reciprocal(pivoted * divisor);
    const $T factor = pivoted * inverse * 0x1p-90$f;
    *fraction = x * divisor * inverse;
    *scale = as_$T((as_$U(rounded) << ($bits == 32 ? 23 : 52)) + as_$U(0x1p90$f));
    return fma(factor, excess, factor);
}

//# erfc
// On an H100, 2**26 float64 elements took 0.40 ms, and 0.61 with the built-in. From the limit on, a tail rounds to 0.
$T erfc_$T($T x) {
    const $T limit = $bits == 32 ? 10.5$f : 27.5$f;
    $T fraction, scale;
    const $T leading = @gaussian(fabs(x) > limit ? limit : fabs(x), 1, 2, &fraction, &scale);
    const $T tail = fma(leading * fraction, @erfc_fit(fma(fraction, ($T)2, ($T)-1)), leading) * scale;
    return x < 0 ? 2 - tail : tail;
}

//# normal_tail
// ndtr(-fabs(x)) over `scale`.
$T normal_tail_$T($T x, $T *scale) {
    const $T limit = $bits == 32 ? 14.5$f : 39.0$f;
    $T fraction;
    const $T leading = 0.5$f * @gaussian(fabs(x) > limit ? limit : fabs(x), 0.5$f, 1, &fraction, scale);
    return fma(leading * fraction, @ndtr_fit(fma(fraction, ($T)2, ($T)-1)), leading);
}

//# ndtr
$T ndtr_$T($T x) {
    $T scale;
    const $T unscaled = @normal_tail(x, &scale), tail = unscaled * scale;
    return x > 0 ? 1 - tail : tail;
}

//# gelu
// In the lower tail x is multiplied in before the scale, which may make the result subnormal.
$T gelu_$T($T x) {
    $T scale;
    const $T unscaled = @normal_tail(x, &scale), tail = unscaled * scale;
    return x < -1 ? fmax(x, ($T)-40) * unscaled * scale : x * (x > 0 ? 1 - tail : tail);
}
