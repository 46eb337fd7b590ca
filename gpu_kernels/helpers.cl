// Functions that generated kernels call. Each section is copied into a kernel that uses it, once for each type, with
// $T the type, $U the unsigned type that its arithmetic wraps in, and $f the suffix of a literal of that type.

//# widen
// Private half conversions need no extension, and are one instruction each on GPUs. For x86 processors PoCL spells
// them out at length, whereas Clang's own become the instruction.
#if defined(__clang__) && defined(__F16C__)
float widen_$T(ushort bits) { return __builtin_load_halff((const __private half *)&bits); }
#else
float widen_$T(ushort bits) { return vload_half(0, (const __private half *)&bits); }
#endif

//# narrow
ushort narrow_$T(float x) {
    ushort bits;
#if defined(__clang__) && defined(__F16C__)
    __builtin_store_halff(x, (__private half *)&bits);
#else
    vstore_half_rte(x, 0, (__private half *)&bits);
#endif
    return bits;
}

//# floor_divide
$T floor_divide_$T($T a, $T b) {
    const $T divisor = (b == 0 || b == -1) ? 1 : b;  // dividing the lowest value by -1 traps
    const $T quotient = a / divisor;
    const $T rest = a - quotient * divisor;
    if (b == 0) return 0;
    if (b == -1) return ($T)(0 - ($U)a);
    return quotient - (rest != 0 && (rest < 0) != (b < 0));
}

//# remainder
$T remainder_$T($T a, $T b) {
    const $T rest = a % ((b == 0 || b == -1) ? 1 : b);
    return (rest != 0 && (rest < 0) != (b < 0)) ? rest + b : rest;
}

//# gcd
$T gcd_$T($T a, $T b) {
    while (b != 0) {
        const $T rest = a % b;
        a = b;
        b = rest;
    }
    return a;
}

//# power
$T power_$T($T base, $T exponent) {
    $U result = 1;
    for ($U square = base; exponent > 0; exponent >>= 1) {
        if (exponent & 1) result *= square;
        square *= square;
    }
    return ($T)result;
}

//# divide_by_scalar
// A float64 division is dozens of instructions. A power of two has an exact reciprocal, and all items branch alike.
double divide_by_scalar_$T(double x, double divisor) {
    const ulong bits = as_ulong(divisor);
    const uint exponent = (bits >> 52) & 0x7ff;
    if ((bits << 12) == 0 && exponent >= 1 && exponent <= 2045) return x * as_double((2046UL << 52) - bits);
    return x / divisor;
}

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
$T ndtr_$T($T x) {
    // The lower tail magnifies the rounding of x / sqrt(2) by x * x, so the part lost is put back by the derivative.
    const $T high = 0.707106781186547524401$f;
    const $T low = sizeof($T) == 4 ? 1.21016171044789704e-8$f : -4.83364665672645652e-17$f;
    const $T t = -x * high;
    const $T lost = fma(-x, high, -t) - x * low;
    const $T tail = 0.5$f * erfc(t);
    return (x < 0 && x > -40) ? tail - lost * 0.564189583547756287$f * exp(-t * t) : tail;
}

//# accumulate
// Kahan's step. Once the total is infinite or NaN there is nothing to compensate.
void accumulate_$T($T *total, $T *excess, $T x) {
    const $T term = x - *excess;
    const $T sum = *total + term;
    const $T error = (sum - *total) - term;
    *excess = fabs(error) < INFINITY ? error : 0;
    *total = sum;
}

//# quotient
// n / d for n under 2**(bits - 1), from the multiplier and shift that the host works out for d.
$T quotient_$T($T n, $T multiplier, $T shift) { return ($T)((mul_hi(($U)n, ($U)multiplier) + ($U)n) >> shift); }

//# report
#ifdef cl_khr_int64_base_atomics
#pragma OPENCL EXTENSION cl_khr_int64_base_atomics : enable
void report_$T(__global long *cell, long value) { atom_xchg(cell, value); }
#else
void report_$T(__global long *cell, long value) { *cell = value; }
#endif

//# half_arithmetic
// A float16 sum or product has the bits of the float32 one rounded, since float32 has over twice the precision.
// Doing without the conversions took GELU on 2**26 elements from 109 to 91 us on an H200.
#ifdef HAS_PTX_HALF
#define HALF_OPERATION(name, instruction, symbol) \
    ushort half_##name(ushort a, ushort b) { \
        ushort result; \
        asm(instruction " %0, %1, %2;" : "=h"(result) : "h"(a), "h"(b)); \
        return result; \
    }
// 1 - 2 / (1 + exp(2x)) from the hardware's approximations is off by under 1e-6, a small share of a float16 step
// except near zero, where tanh(x) rounds to x.
ushort half_tanh(ushort bits) {
    const float x = widen_float(bits);
    float power, inverse;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x * 2.88539008f));
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(inverse) : "f"(power + 1.0f));
    return narrow_float(fabs(x) < 0.025f ? x : fma(inverse, -2.0f, 1.0f));
}
#else
ushort half_tanh(ushort bits) { return narrow_float(tanh(widen_float(bits))); }
#define HALF_OPERATION(name, instruction, symbol) \
    ushort half_##name(ushort a, ushort b) { return narrow_float(widen_float(a) symbol widen_float(b)); }
#endif
HALF_OPERATION(add, "add.rn.f16", +)
HALF_OPERATION(subtract, "sub.rn.f16", -)
HALF_OPERATION(multiply, "mul.rn.f16", *)
