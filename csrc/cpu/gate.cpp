#include "cpu/gate.hpp"

#include <nanobind/stl/string.h>

#include <algorithm>
#include <numeric>
#include <stdexcept>
#include <vector>

#include "cpu/simd/gates.hpp"
#include "cpu/threads.hpp"

namespace lazygraph::cpu {
namespace {

namespace nb = nanobind;
using namespace nb::literals;

// About ten microseconds of work. A chunk of edges gives 32 tasks.
constexpr int64_t kValuesInTask = 1 << 13;

// `simd` is one of simd_levels().
const Gates& gates_for([[maybe_unused]] const std::string& simd, bool has_tangents) {
#ifdef LG_HAS_AVX2
    if (simd != "portable") return avx2_gates[has_tangents];
#endif
    return portable_gates[has_tangents];
}

// Of a tensor or None. The caller in Python has checked its type and shape.
template <class T = float> T* address(nb::handle tensor) {
    return tensor.is_none() ? nullptr : reinterpret_cast<T*>(nb::cast<uintptr_t>(tensor.attr("data_ptr")()));
}

int64_t count_rows(nb::handle owner, const char* name) {
    return int64_t(nb::len(nb::object(owner.attr(name))));
}

Pair read_pair(nb::handle owner, const char* values, const char* tangents) {
    return {address(owner.attr(values)), address(owner.attr(tangents))};
}

Norm read_norm(nb::handle norm) {
    const int64_t width = count_rows(norm, "gain");
    if (width % kWidthStep) throw std::invalid_argument("A row cannot be " + std::to_string(width) + " wide");
    return {width, address(norm.attr("gain")), address(norm.attr("shift")),
            nb::cast<float>(norm.attr("eps"))};
}

// Rows in an order that gives each task a range of them.
class Tasks {
public:
    // Each task gets consecutive rows.
    Tasks(int64_t num_rows, int64_t width) : width_(width), rows_(num_rows), starts_(count(num_rows) + 1) {
        std::iota(rows_.begin(), rows_.end(), 0);
        for (int64_t task = 0; task <= size(); ++task) starts_[task] = num_rows * task / size();
    }

    // All edges of one node go to the same task, in their order. So no two tasks add to the same sum.
    Tasks(const int64_t* nodes, int64_t num_edges, int64_t width, int64_t most_tasks = INT64_MAX)
        : width_(width), rows_(num_edges), starts_(std::min(count(num_edges), most_tasks) + 1) {
        for (int64_t edge = 0; edge < num_edges; ++edge) ++starts_[nodes[edge] % size()];
        std::partial_sum(starts_.begin(), starts_.end(), starts_.begin());
        for (int64_t edge = num_edges; edge--;) rows_[--starts_[nodes[edge] % size()]] = edge;
    }

    // Adds to `dnorm`, if there is one. Each task sums its own part, so the threads do not change the order.
    template <class Work>
    void run(void (*function)(const Work&, Task), const Work& work, int threads,
             float* dnorm = nullptr) const {
        const nb::gil_scoped_release unlocked;
        Interruption never([] { return false; });  // a chunk is soon done
        threads = int(std::min<int64_t>(threads, size()));
        // The gap keeps the threads off each other's cache lines.
        const int64_t scratch_size = kScratchRows * width_ + 32, dnorm_size = dnorm ? 2 * width_ : 0;
        std::vector<float> scratch(threads * scratch_size), dnorms(size() * dnorm_size);
        parallel_for(threads, size(), [&](int64_t task, int worker) {
            function(work, {rows_.data() + starts_[task], rows_.data() + starts_[task + 1],
                            scratch.data() + worker * scratch_size, dnorms.data() + task * dnorm_size});
        });
        for (int64_t task = 1; task < size(); ++task)
            for (int64_t c = 0; c < dnorm_size; ++c) dnorms[c] += dnorms[task * dnorm_size + c];
        for (int64_t c = 0; c < dnorm_size; ++c) dnorm[c] += dnorms[c];
    }

private:
    int64_t count(int64_t num_rows) const { return std::max<int64_t>(1, num_rows * width_ / kValuesInTask); }
    int64_t size() const { return int64_t(starts_.size()) - 1; }

    const int64_t width_;
    std::vector<int64_t> rows_, starts_;
};

Gating read_gating(nb::handle given) {
    Gating gating{};
    gating.norm = read_norm(given.attr("norm"));
    gating.sources = address<int64_t>(given.attr("edges").attr("sources"));
    gating.targets = address<int64_t>(given.attr("edges").attr("targets"));
    gating.product = read_pair(given, "product", "tproduct");
    gating.nodes = read_pair(given, "nodes", "tnodes");
    gating.weights = read_pair(given, "weights", "tweights");
    const int64_t num_edges = count_rows(given, "product"), num_nodes = count_rows(given, "nodes");
    for (const int64_t* ends : {gating.sources, gating.targets})
        for (int64_t edge = 0; edge < num_edges; ++edge)
            if (ends[edge] < 0 || ends[edge] >= num_nodes)
                throw std::out_of_range("An edge ends at node " + std::to_string(ends[edge]) +
                                        ", but the graph has " + std::to_string(num_nodes) +
                                        " nodes. Number them from 0.");
    return gating;
}

Update read_update(nb::handle given) {
    Update update{};
    update.norm = read_norm(given.attr("norm"));
    update.own = read_pair(given, "own", "town");
    update.own_stride = nb::cast<int64_t>(given.attr("own").attr("stride")(0));
    update.sums = read_pair(given, "sums", "tsums");
    update.constant = nb::cast<float>(given.attr("constant"));
    return update;
}

void gate_forward(nb::handle given, nb::handle y, nb::handle out, nb::handle sums, const std::string& simd,
                  int threads) {
    Gating gating = read_gating(given);
    gating.y = address(y), gating.out = address(out), gating.sums = address(sums);
    const Tasks by_target(gating.targets, count_rows(given, "product"), gating.norm.width, threads);
    by_target.run(gates_for(simd, gating.product.tangents).forward, gating, threads);
}

void gate_backward(nb::handle given, nb::handle dout, nb::handle dsums, nb::handle dnorm, nb::handle dnodes,
                   nb::handle dweights, nb::handle tdnodes, const std::string& simd, int threads) {
    Gating gating = read_gating(given);
    gating.dout = address(dout), gating.dsums = address(dsums), gating.dweights = address(dweights);
    gating.dnodes = {address(dnodes), address(tdnodes)};
    const Gates& gates = gates_for(simd, gating.product.tangents);
    const int64_t num_edges = count_rows(given, "product"), width = gating.norm.width;
    Tasks(gating.sources, num_edges, width).run(gates.backward, gating, threads, address(dnorm));
    Tasks(gating.targets, num_edges, width, threads).run(gates.sum_by_target, gating, threads);
}

void update_forward(nb::handle given, nb::handle x, nb::handle out, const std::string& simd, int threads) {
    Update update = read_update(given);
    update.x = address(x), update.out = address(out);
    const Tasks tasks(count_rows(given, "own"), update.norm.width);
    tasks.run(gates_for(simd, update.own.tangents).update_forward, update, threads);
}

void update_backward(nb::handle given, nb::handle dout, nb::handle dnorm, nb::handle down, nb::handle dsums,
                     nb::handle tdown, const std::string& simd, int threads) {
    Update update = read_update(given);
    update.dout = address(dout), update.down = {address(down), address(tdown)}, update.dsums = address(dsums);
    const Tasks tasks(count_rows(given, "own"), update.norm.width);
    tasks.run(gates_for(simd, update.own.tangents).update_backward, update, threads, address(dnorm));
}

}  // namespace

void define_gate(nb::module_& module) {
    module.def("gate_forward", gate_forward, "gating"_a, "y"_a, "out"_a.none(), "sums"_a, "simd"_a,
               "threads"_a);
    module.def("gate_backward", gate_backward, "gating"_a, "dout"_a.none(), "dsums"_a, "dnorm"_a, "dnodes"_a,
               "dweights"_a.none(), "tdnodes"_a.none(), "simd"_a, "threads"_a);
    module.def("update_forward", update_forward, "update"_a, "x"_a.none(), "out"_a, "simd"_a, "threads"_a);
    module.def("update_backward", update_backward, "update"_a, "dout"_a, "dnorm"_a, "down"_a,
               "dsums"_a.none(), "tdown"_a.none(), "simd"_a, "threads"_a);
}

}  // namespace lazygraph::cpu
