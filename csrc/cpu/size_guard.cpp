#include "cpu/size_guard.hpp"

#include <algorithm>

#include "cpu/search.hpp"

namespace lazygraph::cpu {
namespace {

// Some 50 MB and 30 ms of search. Ordinary batches end before it, and never pay for an estimate.
constexpr int64_t kEdgesBeforeEstimate = 1 << 21;
// An uncertain estimate is repeated, with more atoms, when the effort has doubled.
constexpr int32_t kFirstSample = 128, kSampleGrowth = 8, kLargestSample = 8192;
// An estimate refuses only what is clearly too large: less this many standard errors, it must still exceed
// the limit by this factor. The exact count decides the rest.
constexpr double kStandardErrors = 4, kSafetyFactor = 1.25;

struct Degrees {
    double edges, triplets;
    int32_t structure;
};

// Steps of the golden ratio cover the batch evenly, and do not fall in step with a supercell.
std::vector<int32_t> sample_atoms(int32_t num_atoms, int32_t count) {
    std::vector<int32_t> atoms(std::min(num_atoms, count));
    for (size_t draw = 0; draw < atoms.size(); ++draw)
        atoms[draw] = int32_t(num_atoms <= count ? double(draw)
                                                 : fmod(double(draw) * 0.6180339887498949, 1) * num_atoms);
    std::sort(atoms.begin(), atoms.end());
    return atoms;
}

std::vector<Degrees> sample_degrees(const Problem& problem, int32_t count) {
    const std::vector<int32_t> atoms = sample_atoms(problem.batch.num_atoms, count);
    std::vector<Degrees> sample;
    Workspace workspace;
    for (auto begin = atoms.begin(); begin != atoms.end();) {
        const int32_t structure = problem.structure_of(*begin);
        const auto end = std::lower_bound(begin, atoms.end(), problem.batch.ptr[structure + 1]);
        workspace.centres.assign(begin, end);
        search_structure(problem, structure, &workspace, 1, [&](const Selection& selection, int) {
            if (!selection.is_complete) return;
            const double short_edges = selection.num_short;
            sample.push_back({double(selection.count), short_edges * (short_edges - 1), structure});
        });
        begin = end;
    }
    return sample;
}

struct Estimate {
    double total, error;

    double lower_bound() const { return std::max(0.0, total - kStandardErrors * error) / kSafetyFactor; }
};

Estimate estimate(const std::vector<Degrees>& sample, double Degrees::* quantity, double num_atoms) {
    const double count = double(sample.size());
    double mean = 0, variance = 0;
    for (const Degrees& degrees : sample) mean += degrees.*quantity / count;
    for (const Degrees& degrees : sample)
        variance += (degrees.*quantity - mean) * (degrees.*quantity - mean) / count;
    return {num_atoms * mean, num_atoms * sqrt(variance / count * (1 - count / num_atoms))};
}

}  // namespace

SizeGuard::SizeGuard(const Problem& problem, const Limits& limits)
    : problem_(problem), limits_(limits), next_estimate_(kEdgesBeforeEstimate), sample_size_(kFirstSample) {}

void SizeGuard::record(int64_t edges, int64_t effort) {
    const int64_t total = edges_.fetch_add(edges) + edges;
    const int64_t total_effort = effort_.fetch_add(effort) + effort;
    if (total_effort < kEdgesBeforeEstimate) return;
    const std::lock_guard lock(mutex_);
    if (total_effort >= next_estimate_ && !is_too_large_) estimate_size(total, total_effort);
    refusal_.edges = std::max(refusal_.edges, double(total));
    if (is_too_large_ || !limits_.admit(double(total), 0)) throw refusal_;
}

void SizeGuard::estimate_size(int64_t stored_edges, int64_t effort) {
    const std::vector<Degrees> sample = sample_degrees(problem_, sample_size_);
    const Estimate edges = estimate(sample, &Degrees::edges, problem_.batch.num_atoms);
    const Estimate triplets = estimate(sample, &Degrees::triplets, problem_.batch.num_atoms);
    const auto has_fewer = [](const Degrees& a, const Degrees& b) { return a.edges < b.edges; };
    refusal_ = {Fault::too_many_bytes, std::max_element(sample.begin(), sample.end(), has_fewer)->structure,
                edges.total, triplets.total};
    is_too_large_ = !limits_.admit(edges.lower_bound(), triplets.lower_bound());

    // An estimate below what is already stored has missed a few crowded atoms.
    const bool is_uncertain = edges.total < double(stored_edges) || edges.error > edges.total / 10;
    sample_size_ *= kSampleGrowth;
    next_estimate_ = is_uncertain && sample_size_ <= kLargestSample ? 2 * effort : INT64_MAX;
}

}  // namespace lazygraph::cpu
