// The driver's functions, held to their limits, ranges and exact points. OpenCL allows them an error of several ULP
// even there: PoCL's float32 tanh stops short of 1. Sections are as in helpers.cl.

//# within
// NaN stays NaN.
$T within_$T($T x, $T low, $T high) { return @minimum(@maximum(x, low), high); }

//# odd
// For a function that is x + O(x**3), which near 0 rounds to x.
$T odd_$T($T x, $T value) { return fabs(x) < ($bits == 32 ? 0x1p-13$f : 0x1p-27$f) ? x : value; }

//# saturating
// For an odd function that rounds to `limit` from `start` on.
$T saturating_$T($T x, $T value, $T start, $T limit) {
    return copysign((fabs(x) >= start) | (fabs(value) > limit) ? limit : value, x);
}

//# pi
#define pi_$T 3.14159265358979323846$f

//# split
// x as a mantissa from sqrt(1/2) to sqrt(2), and an exponent. 0, infinity and NaN are their own mantissas.
$T split_$T($T x, $T *exponent) {
    const int fraction = $bits == 32 ? 23 : 52;
    const bool is_tiny = x < 0x1p-100$f, is_ordinary = x > 0 && x < INFINITY;
    const $U bits = as_$U(is_tiny ? x * 0x1p64$f : x), low = as_$U(0.70710678118654752440$f);
    const $U biased = (bits + (as_$U(1.0$f) - low)) >> fraction;
    *exponent = is_ordinary ? (int)biased - ($bits == 32 ? 127 : 1023) - (is_tiny ? 64 : 0) : 0;
    return is_ordinary ? as_$T(bits - (biased << fraction) + as_$U(1.0$f)) : x;
}

//# exact_exp
$T exact_exp_$T($T x) {
    const $T value = exp(x);
    return x == 0 ? 1 : x < ($bits == 32 ? -104 : -746) ? 0 : value;
}

//# exact_exp2
// A whole power is the product of two normal ones, which are written as bits.
$T exact_exp2_$T($T x) {
    const int fraction = $bits == 32 ? 23 : 52, bias = $bits == 32 ? 127 : 1023;
    const int whole = (int)fmin(fmax(x, ($T)(4 - 2 * bias)), ($T)(2 * bias - 4)), first = whole >> 1;
    const $T power = as_$T(($U)(first + bias) << fraction) * as_$T(($U)(whole - first + bias) << fraction);
    const $T value = exp2(x);
    return x == rint(x) ? power : value;
}

//# exact_expm1
$T exact_expm1_$T($T x) {
    const $T value = @maximum(expm1(x), -1);
    return x == 0 ? x : x < ($bits == 32 ? -17.33$f : -37.43$f) ? -1 : value;
}

//# exact_log
$T exact_log_$T($T x) {
    const $T value = log(x);
    return x == 1 ? 0 : value;
}

//# exact_log2
$T exact_log2_$T($T x) {
    $T exponent;
    const $T mantissa = @split(x, &exponent), value = log2(x);
    return mantissa == 1 ? exponent : value;
}

//# exact_log10
// The largest term is exact and added last, so that powers of ten give whole numbers.
$T exact_log10_$T($T x) {
    const $T high = 0.30102999566398119521$f, low = $bits == 32 ? -1.4320989e-8$f : -2.8037281277851704e-18$f;
    $T exponent;
    const $T rest = @exact_log(@split(x, &exponent));
    return fma(exponent, high, fma(rest, 0.43429448190325182765$f, exponent * low));
}

//# exact_log1p
$T exact_log1p_$T($T x) {
    const $T value = log1p(x);
    return x == 0 ? x : value;
}

//# exact_sin
$T exact_sin_$T($T x) { return @odd(x, @within(sin(x), -1, 1)); }

//# exact_cos
$T exact_cos_$T($T x) {
    const $T value = @within(cos(x), -1, 1);
    return x == 0 ? 1 : value;
}

//# exact_tan
$T exact_tan_$T($T x) { return @odd(x, tan(x)); }

//# exact_asin
$T exact_asin_$T($T x) { return fabs(x) > 1 ? NAN : @odd(x, @saturating(x, asin(x), 1, @pi / 2)); }

//# exact_acos
$T exact_acos_$T($T x) {
    const $T value = @within(acos(x), 0, @pi);
    return x == 1 ? 0 : x == 0 ? @pi / 2 : x == -1 ? @pi : value;
}

//# exact_atan
$T exact_atan_$T($T x) {
    const $T value = atan(x);
    return @odd(x, @saturating(x, fabs(x) == 1 ? @pi / 4 : value, $bits == 32 ? 0x1p26$f : 0x1p53$f, @pi / 2));
}

//# exact_atan2
// The axes and the diagonals.
$T exact_atan2_$T($T y, $T x) {
    const $T up = fabs(y), across = fabs(x);
    $T angle = @minimum(fabs(atan2(y, x)), @pi);
    if (up > across && (across == 0 || up == INFINITY)) angle = @pi / 2;
    if (up == across) angle = signbit(x) ? 2.35619449019234492885$f : @pi / 4;
    if (up == 0 ? x == x : across == INFINITY && up < across) angle = signbit(x) ? @pi : 0;
    return copysign(angle, y);
}

//# exact_sinh
$T exact_sinh_$T($T x) { return @odd(x, sinh(x)); }

//# exact_cosh
$T exact_cosh_$T($T x) {
    const $T value = @maximum(cosh(x), 1);
    return x == 0 ? 1 : value;
}

//# exact_tanh
$T exact_tanh_$T($T x) { return @odd(x, @saturating(x, tanh(x), $bits == 32 ? 9.011$f : 19.062$f, 1)); }

//# exact_asinh
$T exact_asinh_$T($T x) { return @odd(x, asinh(x)); }

//# exact_acosh
$T exact_acosh_$T($T x) {
    const $T value = acosh(x);
    return x == 1 ? 0 : value;
}

//# exact_atanh
$T exact_atanh_$T($T x) { return @odd(x, atanh(x)); }

//# exact_erf
$T exact_erf_$T($T x) {
    const $T value = erf(x);
    return @saturating(x, x == 0 ? x : value, $bits == 32 ? 3.92$f : 5.922$f, 1);
}

//# exact_cbrt
// An exact root has a third of the bits, so the driver's is rounded to those and tried.
$T exact_cbrt_$T($T x) {
    const int spare = $bits == 32 ? 16 : 35;
    const $T value = cbrt(x), root = as_$T((as_$U(value) + (($U)1 << (spare - 1))) >> spare << spare);
    const $T lift = fabs(x) < 1 ? 0x1p60$f : 1;  // a subnormal cube would be rounded coarsely
    return root * lift * root * root == x * lift && fabs(x) < INFINITY ? root : value;
}

//# exact_hypot
// The root of a square that is rounded only once is exact. A power of two keeps that square in range.
$T exact_hypot_$T($T x, $T y) {
    const int reach = $bits == 32 ? 30 : 400, step = $bits == 32 ? 90 : 700, fraction = $bits == 32 ? 23 : 52;
    const $U one = as_$U(1.0$f), far = ($U)reach << fraction, jump = ($U)step << fraction;
    const $T larger = fabs(x) > fabs(y) ? fabs(x) : fabs(y), smaller = fabs(x) > fabs(y) ? fabs(y) : fabs(x);
    const $U shift = larger > as_$T(one + far) ? jump : larger < as_$T(one - far) ? 0 - jump : 0;
    const $T across = larger * as_$T(one - shift), up = smaller * as_$T(one - shift);
    const $T first = across * across, second = up * up, square = first + second;
    const $T lost = (second - (square - first)) + (fma(across, across, -first) + fma(up, up, -second));
    return isinf(x) || isinf(y) ? INFINITY : sqrt(square + lost) * as_$T(one + shift);
}

//# exact_pow
// An exact power is a whole power of an exact square root, taken up to ten times. Other arguments leave at the first
// inexact step, which for nearly all is the first.
$T exact_pow_$T($T x, $T y) {
    const $T value = pow(x, y);
    if (y == 0 || x == 1) return 1;
    if (y * 1024 != rint(y * 1024) || fabs(y) > 2048 || value != value || x == 0 || isinf(x)) return value;
    $T exponent, mantissa = @split(fabs(x), &exponent);
    for (; y != rint(y); y *= 2) {
        const $T even = 2 * floor(exponent * 0.5$f), square = even == exponent ? mantissa : 2 * mantissa;
        mantissa = sqrt(square);
        exponent = even * 0.5$f;
        if (fma(mantissa, mantissa, -square) != 0) return value;
    }
    $T power = 1;
    for (int n = 0; mantissa != 1 && n != (int)y; n++) {
        const $T next = power * mantissa;
        if (y < 0 || fma(power, mantissa, -next) != 0) return value;
        power = next;
    }
    return copysign(ldexp(power, (int)exponent * (int)y), value);
}
