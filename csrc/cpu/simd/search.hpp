// The inner loops of the search. For kernels.cpp alone.
#pragma once

#include "cpu/simd/columns.hpp"

namespace lazygraph::cpu {
namespace {

int32_t screen(const Cloud& cloud, const Range* ranges, int num_ranges, Vec3f centre, float radius_squared,
               int32_t* hits, float* squares) {
    const Vec3<float*> points = cloud.points;
    size_t count = 0;
    for (int index = 0; index < num_ranges; ++index) {
        const int64_t end = ranges[index].end;
        int64_t at = ranges[index].begin;
        Pack<int32_t> first = splat(ranges[index].begin);
        const auto screen_pack = [&](unsigned present) {
            const Pack<float> x = centre[0] - load(points[0] + at);
            const Pack<float> y = centre[1] - load(points[1] + at);
            const Pack<float> z = centre[2] - load(points[2] + at);
            const Pack<float> square = multiply_add(x, x, multiply_add(y, y, z * z));
            const unsigned bits = lane_bits(square <= radius_squared) & present;
            const LaneChoice choice(bits);
            choice.store_numbers(hits + count, first);
            choice.store_to(squares + count, square);
            count += count_lanes(bits);
            at += kFloatLanes, first += kFloatLanes;
        };
        while (at + 2 * kFloatLanes <= end) screen_pack(~0u), screen_pack(~0u);
        const unsigned rest = (1u << (end - at)) - 1;
        screen_pack(rest), screen_pack(rest >> kFloatLanes);
    }
    return int32_t(count);
}

Narrowed narrow(const int32_t* hits, const float* squares, int32_t count, Interval<float> band,
                int32_t* kept) {
    Narrowed narrowed{};
    for (int32_t at = 0; at < count; at += kFloatLanes) {
        const Mask<float> present = lane_numbers<int32_t>() < count - at;
        const Mask<float> is_below = load(squares + at) <= band.low;
        const unsigned bits = lane_bits(present & ~is_below & (load(squares + at) <= band.high));
        LaneChoice(bits).store_to(kept + narrowed.kept, load(hits + at));
        narrowed.kept += count_lanes(bits);
        narrowed.below += count_lanes(lane_bits(present & is_below));
    }
    return narrowed;
}

// The k-th smallest is the largest value with fewer than k below it. For a few dozen values, counting
// beats any selection that branches on them.
template <class T> T kth_smallest(T* values, int32_t count, int32_t k) {
    constexpr int kPacks = 4, kStride = kPacks * kLanes<T>;
    for (int pack = 0; pack < kPacks; ++pack) store(values + count + pack * kLanes<T>, splat(T(infinity())));
    Pack<T> best{};
    for (int32_t at = 0; at < count; at += kStride) {
        Pack<T> candidates[kPacks];
        Mask<T> below[kPacks] = {};
        for (int pack = 0; pack < kPacks; ++pack) candidates[pack] = load(values + at + pack * kLanes<T>);
        for (int32_t other = 0; other < count; ++other)
            for (int pack = 0; pack < kPacks; ++pack) below[pack] -= values[other] < candidates[pack];
        for (int pack = 0; pack < kPacks; ++pack)
            best = ((below[pack] < k) & (candidates[pack] > best)) ? candidates[pack] : best;
    }
    T result = 0;
    for (int lane = 0; lane < kLanes<T>; ++lane) result = greater(result, best[lane]);
    return result;
}

void look_up(const Image* images, int32_t* hits, int32_t count, Shift home, Image* ends) {
    if (count == 0) return;
    const PackedImage move = pack_image(0, home);
    for (int lane = 0; lane < kEdgesAtOnce; ++lane) hits[count + lane] = hits[0];
    for (int64_t at = 0; at < count; at += kEdgesAtOnce)
        for (int lane = 0; lane < kEdgesAtOnce; ++lane)
            store(ends + at + lane, load_as<PackedImage>(images + hits[at + lane]) + move);
}

// The shared pair decision, with a pair in each lane.
template <bool kReversed>
Interval<double> measure(const Rule& shared_rule, const Vec3d* positions, const Rows<double>& shared_cell,
                         int32_t atom, const Image* ends, int32_t count, double* distances) {
    const Rule rule = shared_rule;  // copies, which the stores below cannot alias
    const Vec3<Column<double>> centre = in_every_lane(positions[atom]);
    const Rows<Column<double>> cell = in_every_lane(shared_cell);
    Column<double> least = splat(infinity()), greatest{};
    for (int64_t at = 0; at < count; at += kColumnLanes) {
        const Vec3<Column<double>> end = positions_of(positions, ends + at);
        const Vec3<Column<double>> shift = to_doubles(load_columns(ends + at).shifts);
        const Column<double> column =
            square_roots(kReversed ? squared_distance(rule, end, centre, -shift, cell)
                                   : squared_distance(rule, centre, end, shift, cell));
        store(distances + at, column);
        if (kReversed) continue;
        least = least < column ? least : column;
        greatest = greatest > column ? greatest : column;
    }
    Interval<double> extremes{least[0], greatest[0]};
    for (int lane = 1; lane < kColumnLanes; ++lane)
        extremes = {lesser(extremes.low, least[lane]), greater(extremes.high, greatest[lane])};
    return extremes;
}

}  // namespace
}  // namespace lazygraph::cpu
