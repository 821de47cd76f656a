// A basis is computed a column at a time, with a row in each lane, and then transposed. The formulas are with
// each basis in lazygraph/features.
#include "cpu/simd/expansions.hpp"

// This file needs only some of packs.hpp.
#pragma GCC diagnostic ignored "-Wunused-function"

#include "cpu/simd/elementary.hpp"

namespace lazygraph::cpu {
namespace {

// Writes kLanes columns of as many rows, the first row first.
template <class Real> LG_INLINE void store_square(const Pack<Real>* columns, Real* out, int size) {
    for (int row = 0; row < kLanes<Real>; ++row) {
        Pack<Real> values{};
        for (int column = 0; column < kLanes<Real>; ++column) values[column] = columns[column][row];
        store(out + row * size, values);
    }
}

#ifdef __AVX2__
LG_INLINE void store_square(const Pack<float>* columns, float* out, int size) {
    for (int half = 0; half < 2; ++half, out += 4 * size) {
        __m256 pairs[4];
        for (int column = 0; column < 4; ++column) {
            const float* low = reinterpret_cast<const float*>(columns + column) + 4 * half;
            pairs[column] = _mm256_set_m128(_mm_load_ps(low + 4 * kFloatLanes), _mm_load_ps(low));
        }
        const __m256 front[] = {_mm256_unpacklo_ps(pairs[0], pairs[1]),
                                _mm256_unpacklo_ps(pairs[2], pairs[3])};
        const __m256 back[] = {_mm256_unpackhi_ps(pairs[0], pairs[1]),
                               _mm256_unpackhi_ps(pairs[2], pairs[3])};
        store(out, _mm256_shuffle_ps(front[0], front[1], 0x44));
        store(out + size, _mm256_shuffle_ps(front[0], front[1], 0xee));
        store(out + 2 * size, _mm256_shuffle_ps(back[0], back[1], 0x44));
        store(out + 3 * size, _mm256_shuffle_ps(back[0], back[1], 0xee));
    }
}
#endif

// Writes the columns for kLanes rows of inputs.
template <class Real>
using Basis = void(const Real* constants, int size, const Real* values, Pack<Real>* columns);

template <class Real, Basis<Real> basis, int kInputs = 1>
void expand(const Real* constants, int size, const Real* values, int64_t rows, Real* out) {
    constexpr int kRows = kLanes<Real>;
    const int last_square = (size - 1) / kRows * kRows;
    Pack<Real> columns[kMaxBasisSize];
    for (int column = size; column < last_square + kRows; ++column) columns[column] = Pack<Real>{};
    Real spare_values[kRows * kInputs] = {}, spare_out[kRows * (kMaxBasisSize + 1)];
    for (; rows > 0; rows -= kRows, values += kRows * kInputs, out += kRows * size) {
        // Whole vectors would overrun the last rows. They take the same code, on copies.
        const bool is_near_end = rows < 2 * kRows;
        const size_t count = rows < kRows ? rows : kRows;
        if (is_near_end) memcpy(spare_values, values, count * kInputs * sizeof(Real));
        basis(constants, size, is_near_end ? spare_values : values, columns);
        // The last square spills into the start of each next row, so it goes first.
        for (int first = last_square; first >= 0; first -= kRows)
            store_square(columns + first, (is_near_end ? spare_out : out) + first, size);
        if (is_near_end) memcpy(out, spare_out, count * size * sizeof(Real));
    }
}

template <class Real>
LG_INLINE void gaussians(const Real* constants, int size, const Real* values, Pack<Real>* columns) {
    const Real per_width = constants[0], deepest = constants[1];
    const Pack<Real> x = load(values);
    for (int column = 0; column < size; ++column) {
        const Pack<Real> scaled = (x - constants[2 + column]) * per_width, depth = scaled * scaled;
        const Mask<Real> is_zero = depth >= deepest;  // which keeps a NaN
        columns[column] = is_zero ? 0 : exponential<Real>(is_zero ? 0 : -depth);
    }
}

template <class Real>
LG_INLINE void bessels(const Real* constants, int size, const Real* values, Pack<Real>* columns) {
    const Real scale = constants[0], shortest = constants[1], *frequencies = constants + 2;
    const Pack<Real> distance = load(values) < shortest ? shortest : load(values), height = scale / distance;
    for (int column = 0; column < size; ++column)
        columns[column] = sine<Real>(distance * frequencies[column]) * height;
    const Pack<Real> largest_phase = distance * frequencies[size - 1];
    for (int lane = 0; lane < kLanes<Real>; ++lane) {
        if (__builtin_expect(!(largest_phase[lane] > kLargestPhase), 1)) continue;
        for (int column = 0; column < size; ++column)
            columns[column][lane] = Real(sin(double(distance[lane] * frequencies[column]))) * height[lane];
    }
}

template <class Real>
LG_INLINE void polynomials(const Real* constants, int size, const Real* values, Pack<Real>* columns) {
    const Pack<Real> x = load(values);
    Pack<Real> before{}, current = columns[0] = splat(Real(1));
    for (int column = 1; column < size; ++column, constants += 2) {
        columns[column] = fused(constants[0] * x, current, -(constants[1] * before));
        before = current, current = columns[column];
    }
}

template <class Real>
LG_INLINE void harmonics(const Real* constants, int size, const Real* values, Pack<Real>* columns) {
    constexpr Real kShortest = Real(1e-12);  // as in torch's normalize
    Pack<Real> x{}, y{}, z{};
    for (int lane = 0; lane < kLanes<Real>; ++lane, values += 3)
        x[lane] = values[0], y[lane] = values[1], z[lane] = values[2];
    Pack<Real> length = x * x + y * y + z * z;
    for (int lane = 0; lane < kLanes<Real>; ++lane)
        length[lane] = kIsFloat<Real> ? sqrtf(float(length[lane])) : Real(sqrt(double(length[lane])));
    length = length < kShortest ? kShortest : length;
    x /= length, y /= length, z /= length;
    const Pack<Real> squared = x * x + y * y + z * z;
    Pack<Real> real = splat(Real(1)), imaginary{};
    for (int m = 0; m * m < size; ++m) {
        Pack<Real> before{}, current = splat(constants[0]);
        for (int n = m; n * n < size; ++n, constants += 3) {
            if (n > m) {
                const Pack<Real> next = fused(constants[0] * y, current, -(constants[1] * squared * before));
                before = current, current = next;
            }
            const Pack<Real> scaled = constants[2] * current;
            columns[n * (n + 1) - m] = scaled * imaginary;
            columns[n * (n + 1) + m] = scaled * real;
        }
        const Pack<Real> turned = z * real - x * imaginary;
        imaginary = z * imaginary + x * real, real = turned;
    }
}

template <class Real>
constexpr Bases<Real> kBases{expand<Real, gaussians<Real>>, expand<Real, bessels<Real>>,
                             expand<Real, polynomials<Real>>, expand<Real, harmonics<Real>, 3>};

}  // namespace

#ifdef __AVX2__
const Expansions avx2_expansions{kBases<float>, kBases<double>};
#else
const Expansions portable_expansions{kBases<float>, kBases<double>};
#endif

}  // namespace lazygraph::cpu
