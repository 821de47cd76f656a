// Vectors of the width that this file is compiled for: AVX2, or else the 16 bytes of SSE2 and NEON.
// For the sources in this folder alone. The unnamed namespace keeps each SIMD level's copy apart.
#pragma once

#include <stddef.h>
#include <stdint.h>
#include <string.h>

#ifdef __AVX2__
#include <immintrin.h>
#endif

namespace lazygraph::cpu {
namespace {

#ifdef __AVX2__
constexpr int kVectorBytes = 32;
#else
constexpr int kVectorBytes = 16;
#endif

template <class T, int kCount> struct VectorOf {
    typedef T type __attribute__((vector_size(kCount * sizeof(T))));
};
template <class T> constexpr int kLanes = kVectorBytes / sizeof(T);
template <class T> using Pack = typename VectorOf<T, kLanes<T>>::type;
// What comparing two Pack<T> gives: -1 in the lanes where it holds, and 0 elsewhere.
template <class T> using Mask = decltype(Pack<T>{} < Pack<T>{});

template <class Vector> Vector load_as(const void* source) {
    Vector vector;
    memcpy(&vector, source, sizeof vector);
    return vector;
}

template <class T> Pack<T> load(const T* source) { return load_as<Pack<T>>(source); }

template <class Vector> void store(void* target, Vector vector) { memcpy(target, &vector, sizeof vector); }

template <class T> Pack<T> splat(T value) { return value - Pack<T>{}; }

template <class T> Pack<T> lane_numbers() {
    static constexpr T numbers[] = {0, 1, 2, 3, 4, 5, 6, 7};
    return load(numbers);
}

constexpr int kFloatLanes = kLanes<float>;

template <class Vector> Vector clamp_to_one(Vector values) {
    values = values < 1 ? values : 1;
    return values > -1 ? values : -1;
}

#ifdef __AVX2__

// GCC would compare and blend.
Pack<float> clamp_to_one(Pack<float> values) {
    return _mm256_max_ps(_mm256_min_ps(values, splat(1.0f)), splat(-1.0f));
}

unsigned lane_bits(Mask<float> mask) { return unsigned(_mm256_movemask_ps(__m256(mask))); }
int count_lanes(unsigned bits) { return __builtin_popcount(bits); }

// Only for screening, whose margin covers either rounding.
Pack<float> multiply_add(Pack<float> a, Pack<float> b, Pack<float> c) { return _mm256_fmadd_ps(a, b, c); }
Pack<double> square_roots(Pack<double> squares) { return _mm256_sqrt_pd(squares); }

// For each set of lanes, their numbers in rising order, a byte each.
struct LaneLists {
    uint64_t lists[256] = {};
    constexpr LaneLists() {
        for (int bits = 0; bits < 256; ++bits)
            for (int lane = 7; lane >= 0; --lane)
                if (bits >> lane & 1) lists[bits] = lists[bits] << 8 | uint64_t(lane);
    }
};
constexpr LaneLists kLaneLists;

// Stores some lanes of a vector, or their numbers from `first` on, side by side. May write a whole vector.
class LaneChoice {
public:
    explicit LaneChoice(unsigned bits)
        : order_(_mm256_cvtepu8_epi32(
              _mm_loadl_epi64(reinterpret_cast<const __m128i*>(kLaneLists.lists + bits)))) {}

    template <class T> void store_to(T* target, Pack<T> pack) const {
        store(target, Pack<T>(_mm256_permutevar8x32_epi32(__m256i(pack), order_)));
    }
    void store_numbers(int32_t* target, Pack<int32_t> first) const {
        store(target, first + Pack<int32_t>(order_));
    }

private:
    __m256i order_;
};

#else

unsigned lane_bits(Mask<float> mask) {
    const Mask<float> bits = mask & Mask<float>{1, 2, 4, 8};
    return unsigned(bits[0] | bits[1] | bits[2] | bits[3]);
}
// Baseline x86-64 has no popcount, so the sixteen answers are the digits of a constant.
int count_lanes(unsigned bits) { return int(0x4332322132212110 >> 4 * bits & 15); }

Pack<float> multiply_add(Pack<float> a, Pack<float> b, Pack<float> c) { return a * b + c; }
Pack<double> square_roots(Pack<double> squares) {
    return Pack<double>{__builtin_sqrt(squares[0]), __builtin_sqrt(squares[1])};
}

class LaneChoice {
public:
    explicit LaneChoice(unsigned bits) : bits_(bits) {}

    template <class T> void store_to(T* target, Pack<T> pack) const {
        for (int lane = 0; lane < kLanes<T>; ++lane) {
            *target = pack[lane];
            target += bits_ >> lane & 1;
        }
    }
    void store_numbers(int32_t* target, Pack<int32_t> first) const {
        store_to(target, first + lane_numbers<int32_t>());
    }

private:
    unsigned bits_;
};

#endif

}  // namespace
}  // namespace lazygraph::cpu
