// An edge at a time, so that its row is read from memory once, and every sum has one order. Each
// pass is written once: on Floats it gives values, and on Dual it gives their tangents as well.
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

LG_INLINE Floats sum_of_lanes(Floats values) {
    float sum = 0;
    for (int lane = 0; lane < kFloatLanes; ++lane) sum += values[lane];
    return splat(sum);
}

// For lanes that are all alike.
LG_INLINE Floats inverse_root(Floats x) { return splat(1 / sqrtf(x[0])); }

// A value and its tangent, with the rules of differentiation.
struct Dual {
    Floats value, tangent;
};

LG_INLINE Dual operator+(Dual a, Dual b) { return {a.value + b.value, a.tangent + b.tangent}; }
LG_INLINE Dual operator-(Dual a, Dual b) { return {a.value - b.value, a.tangent - b.tangent}; }
LG_INLINE Dual operator-(Dual a) { return {-a.value, -a.tangent}; }
LG_INLINE Dual operator+(Dual a, Floats b) { return {a.value + b, a.tangent}; }
LG_INLINE Dual operator*(Dual a, Floats b) { return {a.value * b, a.tangent * b}; }

LG_INLINE Dual operator*(Dual a, Dual b) {
    return {a.value * b.value, fused(a.value, b.tangent, a.tangent * b.value)};
}

LG_INLINE Dual operator/(Dual a, Dual b) {
    const Floats ratio = a.value / b.value;
    return {ratio, (a.tangent - ratio * b.tangent) / b.value};
}

LG_INLINE Dual sigmoid(Dual x) {
    const Floats logistic = sigmoid(x.value);
    return {logistic, logistic * (1 - logistic) * x.tangent};
}

LG_INLINE Dual inverse_root(Dual x) {
    const Floats root = inverse_root(x.value);
    return {root, -0.5f * root * root * root * x.tangent};
}

LG_INLINE Dual sum_of_lanes(Dual x) { return {sum_of_lanes(x.value), sum_of_lanes(x.tangent)}; }

template <class Number> LG_INLINE Number complement(Number x) { return -x + splat(1.f); }

// What goes to an output that holds either values or tangents.
LG_INLINE Floats result(Floats x) { return x; }
LG_INLINE Floats result(Dual x) { return x.tangent; }

template <class Number> constexpr bool kIsDual = sizeof(Number) == sizeof(Dual);

template <class Number> LG_INLINE Number read(Pair pair, int64_t at) {
    if constexpr (kIsDual<Number>)
        return {load(pair.values + at), load(pair.tangents + at)};
    else
        return load(pair.values + at);
}

LG_INLINE void write(Pair pair, int64_t at, Floats x) { store(pair.values + at, x); }
LG_INLINE void write(Pair pair, int64_t at, Dual x) {
    store(pair.values + at, x.value), store(pair.tangents + at, x.tangent);
}

template <class Number> LG_INLINE void add_to(Pair pair, int64_t at, Number x) {
    write(pair, at, read<Number>(pair, at) + x);
}

// One row of `m` in the task's scratch memory, and silu(layer_norm(m)) on it.
template <class Number> class Row {
public:
    LG_INLINE Row(const Norm& norm, Task task)
        : norm_(norm),
          share_(splat(1 / float(norm.width))),
          m_{task.scratch, task.scratch + norm.width},
          dunit_{task.scratch + 2 * norm.width, task.scratch + 3 * norm.width},
          dnorm_(task.dnorm) {}

    // `columns(c)` gives the vector that starts at column c.
    template <class Columns> LG_INLINE void fill(const Columns& columns) {
        Number sums{}, squares{};
        for (int64_t c = 0; c < norm_.width; c += kFloatLanes) {
            const Number m = columns(c);
            write(m_, c, m), sums = sums + m;
        }
        mean_ = sum_of_lanes(sums) / (Number{} + splat(float(norm_.width)));
        for (int64_t c = 0; c < norm_.width; c += kFloatLanes)
            squares = squares + (m(c) - mean_) * (m(c) - mean_);
        scale_ = inverse_root(sum_of_lanes(squares) * share_ + splat(norm_.eps));
    }

    LG_INLINE Number m(int64_t c) const { return read<Number>(m_, c); }

    LG_INLINE Number activation(int64_t c) const {
        const Number normed = unit(c) * load(norm_.gain + c) + load(norm_.shift + c);
        return normed * sigmoid(normed);
    }

    // Takes the gradient of the activation, adds to those of the norm, and prepares `dm`.
    LG_INLINE void pull_back(const float* dout) {
        Number sums{}, alongs{};
        for (int64_t c = 0; c < norm_.width; c += kFloatLanes) {
            const Floats gain = load(norm_.gain + c);
            const Number unit = this->unit(c), normed = unit * gain + load(norm_.shift + c);
            const Number logistic = sigmoid(normed);
            const Number dnormed = logistic * (normed * complement(logistic) + splat(1.f)) * load(dout + c);
            add_to(dnorm_ + c, result(dnormed * unit));
            add_to(dnorm_ + norm_.width + c, result(dnormed));
            const Number dunit = dnormed * gain;
            write(dunit_, c, dunit), sums = sums + dunit, alongs = alongs + dunit * unit;
        }
        dmean_ = sum_of_lanes(sums) * share_, along_ = sum_of_lanes(alongs) * share_;
    }

    LG_INLINE Number dm(int64_t c) const {
        return (read<Number>(dunit_, c) - dmean_ - unit(c) * along_) * scale_;
    }

private:
    LG_INLINE Number unit(int64_t c) const { return (m(c) - mean_) * scale_; }

    const Norm norm_;
    const Floats share_;
    const Pair m_, dunit_;
    float* const dnorm_;
    Number mean_{}, scale_{}, dmean_{}, along_{};
};

// Where an edge's rows start, and its weight.
template <class Number> struct Edge {
    LG_INLINE Edge(const Gating& gating, int64_t edge)
        : own(edge * gating.norm.width),
          a(gating.sources[edge] * 4 * gating.norm.width),
          b((gating.targets[edge] * 4 + 1) * gating.norm.width),
          v(a + 2 * gating.norm.width),
          total(gating.targets[edge] * 2 * gating.norm.width),
          gates(total + gating.norm.width),
          weight(Number{} + splat(gating.weights.values ? gating.weights.values[edge] : 1)) {
        if constexpr (kIsDual<Number>)
            if (gating.weights.tangents) weight.tangent = splat(gating.weights.tangents[edge]);
    }

    LG_INLINE Number m(const Gating& gating, int64_t c) const {
        return read<Number>(gating.product, own + c) + read<Number>(gating.nodes, a + c) +
               read<Number>(gating.nodes, b + c);
    }

    const int64_t own, a, b, v, total, gates;
    Number weight;
};

// Each function copies its tensors' addresses, which the compiler may then keep in registers.
template <class Number> void forward(const Gating& given, Task task) {
    const Gating gating = given;
    Row<Number> row(gating.norm, task);
    for (const int64_t* number = task.begin; number < task.end; ++number) {
        const Edge<Number> edge(gating, *number);
        row.fill([&](int64_t c) { return edge.m(gating, c); });
        for (int64_t c = 0; c < gating.norm.width; c += kFloatLanes) {
            const Number gate = sigmoid(row.m(c)) * edge.weight;
            if (gating.out)
                store(gating.out + edge.own + c, load(gating.y + edge.own + c) + result(row.activation(c)));
            add_to(gating.sums + edge.total + c, result(gate * read<Number>(gating.nodes, edge.v + c)));
            add_to(gating.sums + edge.gates + c, result(gate));
        }
    }
}

template <class Number> void backward(const Gating& given, Task task) {
    const Gating gating = given;
    Row<Number> row(gating.norm, task);
    for (const int64_t* number = task.begin; number < task.end; ++number) {
        const Edge<Number> edge(gating, *number);
        row.fill([&](int64_t c) { return edge.m(gating, c); });
        if (gating.dout) row.pull_back(gating.dout + edge.own);
        Number dweight{};
        for (int64_t c = 0; c < gating.norm.width; c += kFloatLanes) {
            const Floats dtotal = load(gating.dsums + edge.total + c);
            const Number logistic = sigmoid(row.m(c)), gate = logistic * edge.weight;
            const Number dgate =
                read<Number>(gating.nodes, edge.v + c) * dtotal + load(gating.dsums + edge.gates + c);
            Number dm = dgate * gate * complement(logistic);
            if (gating.dout) dm = dm + row.dm(c);
            write(gating.product, edge.own + c, dm);
            add_to(gating.dnodes, edge.a + c, dm);
            add_to(gating.dnodes, edge.v + c, gate * dtotal);
            dweight = dweight + dgate * logistic;
        }
        if (gating.dweights) gating.dweights[*number] = result(sum_of_lanes(dweight))[0];
    }
}

template <class Number> void sum_by_target(const Gating& given, Task task) {
    const Gating gating = given;
    for (const int64_t* number = task.begin; number < task.end; ++number) {
        const Edge<Number> edge(gating, *number);
        for (int64_t c = 0; c < gating.norm.width; c += kFloatLanes)
            add_to(gating.dnodes, edge.b + c, read<Number>(gating.product, edge.own + c));
    }
}

template <class Number> LG_INLINE Number denominator(const Update& update, int64_t node, int64_t c) {
    return read<Number>(update.sums, (2 * node + 1) * update.norm.width + c) + splat(update.constant);
}

template <class Number> LG_INLINE Number mean(const Update& update, int64_t node, int64_t c) {
    return read<Number>(update.sums, 2 * node * update.norm.width + c) / denominator<Number>(update, node, c);
}

template <class Number> LG_INLINE void fill(Row<Number>& row, const Update& update, int64_t node) {
    row.fill([&](int64_t c) {
        const Number own = read<Number>(update.own, node * update.own_stride + c);
        return update.sums.values ? own + mean<Number>(update, node, c) : own;
    });
}

template <class Number> void update_forward(const Update& given, Task task) {
    const Update update = given;
    Row<Number> row(update.norm, task);
    for (const int64_t* node = task.begin; node < task.end; ++node) {
        fill(row, update, *node);
        for (int64_t c = 0, at = *node * update.norm.width; c < update.norm.width; c += kFloatLanes) {
            const Floats change = result(row.activation(c));
            store(update.out + at + c, update.x ? load(update.x + at + c) + change : change);
        }
    }
}

template <class Number> void update_backward(const Update& given, Task task) {
    const Update update = given;
    const int64_t width = update.norm.width;
    Row<Number> row(update.norm, task);
    for (const int64_t* node = task.begin; node < task.end; ++node) {
        fill(row, update, *node);
        row.pull_back(update.dout + *node * width);
        for (int64_t c = 0; c < width; c += kFloatLanes) {
            const Number dm = row.dm(c);
            write(update.down, *node * update.own_stride + c, dm);
            if (!update.dsums) continue;
            const Number dtotal = dm / denominator<Number>(update, *node, c);
            store(update.dsums + 2 * *node * width + c, result(dtotal));
            store(update.dsums + (2 * *node + 1) * width + c,
                  result(-dtotal * mean<Number>(update, *node, c)));
        }
    }
}

template <class Number>
constexpr Gates kGates{forward<Number>, backward<Number>, sum_by_target<Number>, update_forward<Number>,
                       update_backward<Number>};

}  // namespace

#ifdef __AVX2__
const Gates avx2_gates[2]{kGates<Floats>, kGates<Dual>};
#else
const Gates portable_gates[2]{kGates<Floats>, kGates<Dual>};
#endif

}  // namespace lazygraph::cpu
