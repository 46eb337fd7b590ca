// Transcendental functions that OpenCL lacks, or that are quicker than the built-ins. Sections are as in helpers.cl.

//# wave
// sin or cos in float64, within 2 ULP in a sweep: the Taylor series of sin, after taking out half turns. It needs no
// table and no conversion to an integer. On an H200 the haversine formula took 0.91 ms with it, and 1.10 with the
// built-ins.
double wave_$T(double x, bool cosine) {
    const double size = fabs(x);
    if (!(size < 1e9)) return cosine ? cos(x) : sin(x);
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
    const $T small = exp(-fabs(x));
    return (x < 0 ? small : 1) / (1 + small);
}

//# ndtr
float ndtr_$T(float x) {
    // The lower tail magnifies the rounding of x / sqrt(2) by x * x, so the part lost is put back by the derivative.
    const float high = 0.707106781186547524401f, low = 1.21016171044789704e-8f;
    const float t = -x * high;
    const float lost = fma(-x, high, -t) - x * low;
    const float tail = 0.5f * erfc(t);
    return (x < 0 && x > -40) ? tail - lost * 0.564189583547756287f * exp(-t * t) : tail;
}

//# reciprocal
// Of a double of moderate size, within 1 ULP.
double reciprocal_$T(double x) {
#ifdef HAS_PTX_RECIPROCAL
    double rough;
    asm("rcp.approx.ftz.f64 %0, %1;" : "=d"(rough) : "d"(x));
    const double error = fma(-x, rough, 1.0);
    return fma(fma(error, error, error), rough, rough);
#else
    return 1 / x;
#endif
}

//# split_exp
// exp(high + low) is (1 + the result) * 2**n, with n in the low bits of `exponent`.
double split_exp_$T(double high, double low, ulong *exponent) {
    const double rounded = fma(high, M_LOG2E, 0x1.8p52), doublings = rounded - 0x1.8p52;
    const double rest = fma(doublings, -M_LN2, high) + fma(doublings, -2.3190468138462996e-17, low);
    *exponent = as_ulong(rounded);
    return fma(rest * rest, @expm1_fit(rest), rest);
}

//# gaussian
// exp(-decay * x**2) / (1 + slope * x), over `scale`, which keeps it from underflow. The fitted part of a tail is a
// function of `fraction`. Having no branch, these let the lanes of an item overlap and share their coefficients.
double gaussian_$T(double x, double decay, double slope, double *fraction, double *scale) {
    const double decayed = x * -decay, power = decayed * x;
    ulong exponent;
    const double excess = @split_exp(power, fma(decayed, x, -power), &exponent);
    const double pivoted = x + @tail_pivot, divisor = fma(x, slope, 1.0), inverse = @reciprocal(pivoted * divisor);
    const double factor = pivoted * inverse * 0x1p-100;
    *fraction = x * divisor * inverse;
    *scale = as_double((exponent + 1023 + 100) << 52);
    return fma(factor, excess, factor);
}

//# wide_erfc
// On an H100, 2**26 elements took 0.40 ms, and 0.61 with the built-in.
double wide_erfc_$T(double x) {
    double fraction, scale;
    const double leading = @gaussian(fabs(x) > 27.5 ? 27.5 : fabs(x), 1, 2, &fraction, &scale);
    const double tail = fma(leading * fraction, @erfc_fit(fma(fraction, 2.0, -1.0)), leading) * scale;
    return as_long(x) < 0 ? 2 - tail : tail;
}

//# wide_ndtr
double wide_ndtr_$T(double x) {
    double fraction, scale;
    const double leading = 0.5 * @gaussian(fabs(x) > 39 ? 39 : fabs(x), 0.5, 1, &fraction, &scale);
    const double tail = fma(leading * fraction, @ndtr_fit(fma(fraction, 2.0, -1.0)), leading) * scale;
    return as_long(x) < 0 ? tail : 1 - tail;
}

//# wide_erf
double wide_erf_$T(double x) {
    const double size = fabs(x) > 6 ? 6 : fabs(x);
    ulong exponent;
    const double excess = @split_exp(-fma(size, @erf_fit(size), size), 0, &exponent);
    const double scale = as_double((exponent + 1023) << 52);
    return copysign(fma(scale, excess, scale - 1), x);
}
