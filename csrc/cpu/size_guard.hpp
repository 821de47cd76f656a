// Refuses a batch whose graph is too large, long before the search has filled the memory with it.
#pragma once

#include <atomic>
#include <mutex>

#include "cpu/problem.hpp"

namespace lazygraph::cpu {

// Mirrored by Limits in lazygraph/engine/limits.py.
struct Limits {
    double max_bytes, max_edges;
    double edge_bytes, triplet_bytes;

    double bytes(double edges, double triplets) const {
        return edges * edge_bytes + triplets * triplet_bytes;
    }
    bool admit(double edges, double triplets) const {
        return bytes(edges, triplets) <= max_bytes && edges <= max_edges;
    }
};

class SizeGuard {
public:
    SizeGuard(const Problem& problem, const Limits& limits);

    // Called as the search stores edges, from any thread. Throws a Refusal once the graph cannot fit.
    // `effort` also counts the edges of centres that must search again, so that a crowd of them is sampled.
    void record(int64_t edges, int64_t effort);

private:
    // Estimates the size of the whole graph from a sample of its atoms.
    void estimate_size(int64_t stored_edges, int64_t effort);

    const Problem& problem_;
    const Limits limits_;
    std::atomic<int64_t> edges_{0}, effort_{0};
    std::mutex mutex_;
    int64_t next_estimate_;
    int32_t sample_size_;
    bool is_too_large_ = false;
    Refusal refusal_{};
};

}  // namespace lazygraph::cpu
