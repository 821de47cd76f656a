// Between rows, as arrays hold them, and columns with an edge in each lane. For kernels.cpp alone.
#pragma once

#include "cpu/simd/kernels.hpp"
#include "cpu/simd/packs.hpp"

namespace lazygraph::cpu {
namespace {

// As many lanes as a Pack<double> has.
constexpr int kColumnLanes = kLanes<double>;
static_assert(kColumnLanes <= kEdgesAtOnce);
template <class T> using Column = typename VectorOf<T, kColumnLanes>::type;

template <class To, class Vector> Column<To> convert(Vector column) {
    return __builtin_convertvector(column, Column<To>);
}

template <class To, class Vector> Vec3<Column<To>> convert(Vec3<Vector> columns) {
    return {{convert<To>(columns[0]), convert<To>(columns[1]), convert<To>(columns[2])}};
}

Vec3<Column<double>> in_every_lane(const Vec3d& row) {
    return {{splat(row[0]), splat(row[1]), splat(row[2])}};
}

Rows<Column<double>> in_every_lane(const Rows<double>& rows) {
    return {{in_every_lane(rows[0]), in_every_lane(rows[1]), in_every_lane(rows[2])}};
}

// An Image as one vector, so that one addition moves it.
using PackedImage = VectorOf<int32_t, 4>::type;

PackedImage pack_image(int32_t atom, Shift shift) { return PackedImage{atom, shift[0], shift[1], shift[2]}; }

struct ImageColumns {
    Column<int32_t> atoms;
    Vec3<Column<int32_t>> shifts;
};

template <class Real> void store_rows(Vec3<Real>* rows, Vec3<Column<Real>> columns) {
    for (int lane = 0; lane < kColumnLanes; ++lane)
        rows[lane] = {{columns[0][lane], columns[1][lane], columns[2][lane]}};
}

#ifdef __AVX2__

// May write one element beyond the last row.
void store_rows(Vec3f* rows, Vec3<Column<float>> columns) {
    const __m128 low = _mm_unpacklo_ps(columns[0], columns[1]),
                 high = _mm_unpackhi_ps(columns[0], columns[1]);
    store(rows, _mm_shuffle_ps(low, columns[2], 0x04));
    store(rows + 1, _mm_shuffle_ps(low, columns[2], 0x1e));
    store(rows + 2, _mm_shuffle_ps(high, columns[2], 0x24));
    store(rows + 3, _mm_shuffle_ps(high, columns[2], 0x3e));
}

LG_INLINE ImageColumns load_columns(const Image* images) {
    const auto image = [&](int lane) { return load_as<__m128i>(images + lane); };
    const __m128i front[] = {_mm_unpacklo_epi32(image(0), image(1)), _mm_unpacklo_epi32(image(2), image(3))};
    const __m128i back[] = {_mm_unpackhi_epi32(image(0), image(1)), _mm_unpackhi_epi32(image(2), image(3))};
    return {Column<int32_t>(_mm_unpacklo_epi64(front[0], front[1])),
            {{Column<int32_t>(_mm_unpackhi_epi64(front[0], front[1])),
              Column<int32_t>(_mm_unpacklo_epi64(back[0], back[1])),
              Column<int32_t>(_mm_unpackhi_epi64(back[0], back[1]))}}};
}

// A position is read as (x, y) and (y, z), which never reaches past the user's array.
LG_INLINE Vec3<Column<double>> positions_of(const Vec3d* positions, const Image* images) {
    const auto pairs = [&](int lane, int axis) {
        return _mm256_set_m128d(_mm_loadu_pd(&positions[images[lane + 2].atom][axis]),
                                _mm_loadu_pd(&positions[images[lane].atom][axis]));
    };
    const __m256d even = pairs(0, 0), odd = pairs(1, 0);
    return {{_mm256_unpacklo_pd(even, odd), _mm256_unpackhi_pd(even, odd),
             _mm256_unpackhi_pd(pairs(0, 1), pairs(1, 1))}};
}

// May write one element beyond the last row.
LG_INLINE void store_shifts(Shift* shifts, const Image* images) {
    for (int lane = 0; lane < kColumnLanes; ++lane)
        store(shifts + lane, _mm_srli_si128(load_as<__m128i>(images + lane), sizeof(int32_t)));
}

// GCC converts a vector to a wider one in halves.
Column<double> to_doubles(Column<int32_t> column) { return _mm256_cvtepi32_pd(__m128i(column)); }

#else

LG_INLINE ImageColumns load_columns(const Image* images) {
    const auto shifts = [&](int axis) {
        return Column<int32_t>{images[0].shift[axis], images[1].shift[axis]};
    };
    return {Column<int32_t>{images[0].atom, images[1].atom}, {{shifts(0), shifts(1), shifts(2)}}};
}

LG_INLINE Vec3<Column<double>> positions_of(const Vec3d* positions, const Image* images) {
    const Vec3d &first = positions[images[0].atom], &second = positions[images[1].atom];
    const auto column = [&](int axis) { return Column<double>{first[axis], second[axis]}; };
    return {{column(0), column(1), column(2)}};
}

LG_INLINE void store_shifts(Shift* shifts, const Image* images) {
    for (int lane = 0; lane < kColumnLanes; ++lane) shifts[lane] = images[lane].shift;
}

Column<double> to_doubles(Column<int32_t> column) { return convert<double>(column); }

#endif

Vec3<Column<double>> to_doubles(Vec3<Column<int32_t>> columns) {
    return {{to_doubles(columns[0]), to_doubles(columns[1]), to_doubles(columns[2])}};
}

}  // namespace
}  // namespace lazygraph::cpu
