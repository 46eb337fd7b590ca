// Functions that generated kernels call. Each section is copied into a kernel that uses it, once for each type, with
// $T the type, $bits its width, $U the unsigned type that its arithmetic wraps in, and $f the suffix of its literals.
// An at sign calls another section, of this file, limits.cl, maths.cl or polynomials.cl.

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

//# invert
// A negative divisor is not safe, since it would give a zero the wrong sign.
$T invert_$T($T divisor, bool *safe) {
    *safe &= divisor >= 0x1p-32$f & divisor <= 0x1p32$f;
    return 1 / divisor;
}

//# divide_by_inverse
// An overflow of the estimate shows as NaN. Above the limit, the remainder and the quotient are far from underflow.
$T divide_by_inverse_$T($T x, $T divisor, $T inverse, bool *safe) {
    const $T estimate = x * inverse;
    const $T quotient = fma(-fma(estimate, divisor, -x), inverse, estimate);
    *safe &= (fabs(x) >= 0x1p-64$f | x == 0) & quotient == quotient;
    return quotient;
}

//# exchange
// The word of the item whose place differs by the bits of `reach`, which is under EXCHANGE_REACH. All items must ask.
#ifdef HAS_PTX_SHUFFLE
#define EXCHANGE_REACH 32
uint exchange_uint(uint word, int reach) {
    uint other;
    asm volatile("shfl.sync.bfly.b32 %0, %1, %2, 31, -1;" : "=r"(other) : "r"(word), "r"(reach));
    return other;
}
#else
#define EXCHANGE_REACH 1
uint exchange_uint(uint word, int reach) { return word; }
#endif
#define exchange_ulong(word, reach) upsample(exchange_uint((word) >> 32, reach), exchange_uint(word, reach))

//# minimum
$T minimum_$T($T a, $T b) {
#if defined(HAS_PTX_EXTREMES) && $bits == 32
    asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
#else
    return a < b || a != a ? a : b;
#endif
}

//# maximum
$T maximum_$T($T a, $T b) {
#if defined(HAS_PTX_EXTREMES) && $bits == 32
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
#else
    return a > b || a != a ? a : b;
#endif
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
    const float x = @widen(bits);
    float power, inverse;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x * 2.88539008f));
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(inverse) : "f"(power + 1.0f));
    return @narrow(fabs(x) < 0.025f ? x : fma(inverse, -2.0f, 1.0f));
}
#else
ushort half_tanh(ushort bits) { return @narrow(@exact_tanh(@widen(bits))); }
#define HALF_OPERATION(name, instruction, symbol) \
    ushort half_##name(ushort a, ushort b) { return @narrow(@widen(a) symbol @widen(b)); }
#endif
HALF_OPERATION(add, "add.rn.f16", +)
HALF_OPERATION(subtract, "sub.rn.f16", -)
HALF_OPERATION(multiply, "mul.rn.f16", *)

//# rough_exp
// For a result that is rounded to float16.
float rough_exp_$T(float x) {
#ifdef HAS_PTX_HALF
    float power;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x * 1.44269504f));
    return power;
#else
    return @exact_exp(x);
#endif
}
