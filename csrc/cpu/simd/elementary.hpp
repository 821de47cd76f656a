// The exponential and the sine of a Pack, to a few units of rounding. No lane's result depends on another.
#pragma once

#include "cpu/simd/packs.hpp"
#include "geometry/portable.hpp"

namespace lazygraph::cpu {
namespace {

template <class Real> constexpr bool kIsFloat = sizeof(Real) == sizeof(float);
template <class Real> constexpr int kMantissaBits = kIsFloat<Real> ? 23 : 52;
// Adding this rounds a number to a whole one, which the sum then has in its lowest bits.
template <class Real> constexpr Real kRounder = Real(int64_t(3) << (kMantissaBits<Real> - 1));

// a * b + c, fused where the SIMD level can.
template <class Vector> LG_INLINE Vector fused(Vector a, Vector b, Vector c) { return a * b + c; }
#ifdef __AVX2__
LG_INLINE Pack<float> fused(Pack<float> a, Pack<float> b, Pack<float> c) { return _mm256_fmadd_ps(a, b, c); }
LG_INLINE Pack<double> fused(Pack<double> a, Pack<double> b, Pack<double> c) {
    return _mm256_fmadd_pd(a, b, c);
}
#endif

LG_INLINE Pack<float> shift_bits(Pack<float> pack, int by) { return Pack<float>(Pack<uint32_t>(pack) << by); }
LG_INLINE Pack<double> shift_bits(Pack<double> pack, int by) {
    return Pack<double>(Pack<uint64_t>(pack) << by);
}

constexpr double factorial(int n) { return n > 1 ? n * factorial(n - 1) : 1; }

// 1 / kFirst! + x / (kFirst + kStep)! + x^2 / (kFirst + 2 kStep)! and so on, up to kLast!.
template <class Real, int kFirst, int kStep, int kLast> LG_INLINE Pack<Real> taylor_series(Pack<Real> x) {
    constexpr Real kTerm = Real(1 / factorial(kFirst));
    if constexpr (kFirst == kLast)
        return splat(kTerm);
    else
        return fused(taylor_series<Real, kFirst + kStep, kStep, kLast>(x), x, splat(kTerm));
}

// For NaN, or an x whose exponential is a normal number. The relative error is that of rounding x.
template <class Real> LG_INLINE Pack<Real> exponential(Pack<Real> x) {
    constexpr Real kBiased = kRounder<Real> + (kIsFloat<Real> ? 127 : 1023);
    const Pack<Real> doublings = fused(x, splat(Real(M_LOG2E)), splat(kBiased));
    const Pack<Real> rest = fused(doublings - kBiased, splat(Real(-M_LN2)), x);
    constexpr int kDegree = kIsFloat<Real> ? 7 : 13;
    return taylor_series<Real, 0, 1, kDegree>(rest) * shift_bits(doublings, kMantissaBits<Real>);
}

constexpr int kLargestPhase = 8192;

// For |x| up to kLargestPhase.
template <class Real> LG_INLINE Pack<Real> sine(Pack<Real> x) {
    // Pi in three parts, the first two so short that their multiples are exact (Cody and Waite).
    constexpr double kHigh = 0x1.92p1, kMiddle = kIsFloat<Real> ? 0x1.fb4p-11 : 0x1.fb54442p-11;
    constexpr double kLow = (M_PI - kHigh - kMiddle) + 1.2246467991473532e-16;  // what M_PI lacks
    const Pack<Real> rounded = fused(x, splat(Real(M_1_PI)), splat(kRounder<Real>));
    const Pack<Real> half_turns = rounded - kRounder<Real>;
    x = fused(half_turns, splat(Real(-kHigh)), x);
    x = fused(half_turns, splat(Real(-kMiddle)), x);
    x = fused(half_turns, splat(Real(-kLow)), x);
    // An odd number of half turns flips the sign.
    x = Pack<Real>(Mask<Real>(x) ^ Mask<Real>(shift_bits(rounded, 8 * sizeof(Real) - 1)));
    constexpr int kDegree = kIsFloat<Real> ? 13 : 21;
    return x * taylor_series<Real, 1, 2, kDegree>(-x * x);
}

}  // namespace
}  // namespace lazygraph::cpu
