// An edge at a time, so that its row is read from memory once, and every sum has one order.
#include "cpu/simd/gates.hpp"

// This file needs only some of packs.hpp.
#pragma GCC diagnostic ignored "-Wunused-function"

#include "cpu/simd/elementary.hpp"

namespace lazygraph::cpu {
namespace {

using Floats = Pack<float>;
static_assert(kWidthStep % kFloatLanes == 0);

// NaN stays NaN.
LG_INLINE Floats clamp_to(float limit, Floats x) {
#ifdef __AVX2__
    return _mm256_max_ps(splat(-limit), _mm256_min_ps(splat(limit), x));
#else
    x = x > limit ? limit : x;
    return x < -limit ? -limit : x;
#endif
}

LG_INLINE Floats sigmoid(Floats x) {
    // Within 1e-26 of 0 or 1. Further out, products with it would be subnormal, which is slow.
    constexpr float kFurthest = 60;
    constexpr float kBiased = kRounder<float> + 127;
    x = clamp_to(kFurthest, x);
    const Floats halvings = fused(x, splat(float(-M_LOG2E)), splat(kBiased));
    const Floats rest = fused(halvings - kBiased, splat(float(M_LN2)), x), square = rest * rest;
    // exp(rest) is (even + odd) / (even - odd) to 1e-8 (Pade), so one division serves for both.
    const Floats even = fused(square, splat(12.f), splat(120.f)), odd = rest * (square + 60);
    return (even + odd) / fused(shift_bits(halvings, 23), even - odd, even + odd);
}

LG_INLINE void add_to(float* sum, Floats values) { store(sum, load(sum) + values); }

LG_INLINE void add_to(double* sum, Floats values) {
#ifdef __AVX2__
    store(sum, load(sum) + _mm256_cvtps_pd(_mm256_castps256_ps128(values)));
    store(sum + 4, load(sum + 4) + _mm256_cvtps_pd(_mm256_extractf128_ps(values, 1)));
#else
    for (int lane = 0; lane < kFloatLanes; ++lane) sum[lane] += values[lane];
#endif
}

LG_INLINE float mean_of(Floats sums, int64_t count) {
    float sum = 0;
    for (int lane = 0; lane < kFloatLanes; ++lane) sum += sums[lane];
    return sum / float(count);
}

// An edge's row of m, which takes the place of its product.
struct Row {
    LG_INLINE Row(const Gating& gating, int64_t edge)
        : own(edge * gating.width),
          source(gating.sources[edge] * gating.width),
          target(gating.targets[edge] * gating.width),
          m(gating.product + own) {
        const int64_t width = gating.width;
        const float *from = gating.nodes + source, *to = gating.nodes + gating.num_nodes * width + target;
        Floats sums{}, squares{};
        for (int64_t c = 0; c < width; c += kFloatLanes) {
            const Floats sum = load(m + c) + load(from + c) + load(to + c);
            store(m + c, sum), sums += sum;
        }
        mean = mean_of(sums, width);
        for (int64_t c = 0; c < width; c += kFloatLanes)
            squares += (load(m + c) - mean) * (load(m + c) - mean);
        scale = 1 / sqrtf(mean_of(squares, width) + gating.eps);
    }

    LG_INLINE Floats unit(int64_t c) const { return (load(m + c) - mean) * scale; }

    const int64_t own, source, target;  // where the rows start
    float* const m;
    float mean, scale;
};

void forward(Gating gating, const float* y, Sums sums) {
    const float* sent = gating.nodes + 2 * gating.num_nodes * gating.width;
    for (int64_t edge = 0; edge < gating.num_edges; ++edge) {
        const Row row(gating, edge);
        for (int64_t c = 0; c < gating.width; c += kFloatLanes) {
            const Floats gate = sigmoid(load(row.m + c));
            if (sums.out) {
                const Floats normed = fused(row.unit(c), load(gating.gain + c), load(gating.shift + c));
                store(sums.out + row.own + c, fused(normed, sigmoid(normed), load(y + row.own + c)));
            }
            add_to(sums.gates + row.target + c, gate);
            add_to(sums.total + row.target + c, gate * load(sent + row.source + c));
        }
    }
}

// Writes what the slope of `out` adds to that of m.
LG_INLINE void pull_through_norm(const Gating& gating, const Row& row, const float* dout, float* dnorm,
                                 float* dm) {
    Floats sums{}, alongs{};
    for (int64_t c = 0; c < gating.width; c += kFloatLanes) {
        const Floats unit = row.unit(c), gain = load(gating.gain + c);
        const Floats normed = fused(unit, gain, load(gating.shift + c)), logistic = sigmoid(normed);
        const Floats dnormed = load(dout + c) * logistic * (1 + normed * (1 - logistic)),
                     dunit = dnormed * gain;
        add_to(dnorm + c, dnormed * unit);
        add_to(dnorm + gating.width + c, dnormed);
        store(dm + c, dunit), sums += dunit, alongs += dunit * unit;
    }
    const float mean = mean_of(sums, gating.width), along = mean_of(alongs, gating.width);
    for (int64_t c = 0; c < gating.width; c += kFloatLanes)
        store(dm + c, (load(dm + c) - mean - row.unit(c) * along) * row.scale);
}

void backward(Gating gating, Slopes slopes, float* dnodes, float* dnorm, float* spare_row) {
    const int64_t plane = gating.num_nodes * gating.width;
    for (int64_t edge = 0; edge < gating.num_edges; ++edge) {
        const Row row(gating, edge);
        if (slopes.out) pull_through_norm(gating, row, slopes.out + row.own, dnorm, spare_row);
        for (int64_t c = 0; c < gating.width; c += kFloatLanes) {
            const int64_t source = row.source + c, target = row.target + c;
            const Floats gate = sigmoid(load(row.m + c)), dtotal = load(slopes.total + target);
            const Floats dgate =
                fused(dtotal, load(gating.nodes + 2 * plane + source), load(slopes.gates + target));
            const Floats dm = fused(dgate, gate * (1 - gate), load(spare_row + c));
            store(row.m + c, dm);
            add_to(dnodes + source, dm);
            add_to(dnodes + plane + target, dm);
            add_to(dnodes + 2 * plane + source, dtotal * gate);
        }
    }
}

}  // namespace

#ifdef __AVX2__
const Gates avx2_gates{forward, backward};
#else
const Gates portable_gates{forward, backward};
#endif

}  // namespace lazygraph::cpu
