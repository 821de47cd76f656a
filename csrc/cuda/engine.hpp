// The host's side of a search on the device. Plain C++, so that nvcc never compiles the bindings.
#pragma once

#include <stddef.h>

#include <vector>

#include "geometry/batch.hpp"
#include "geometry/outputs.hpp"

namespace lazygraph::cuda {

struct Queue {
    int device;
    uintptr_t stream;
};

// A tensor on the host, and its place in the upload.
struct Piece {
    const char* source;
    size_t bytes, offset;
};

// Within the device. The target is a multiple of 16.
struct Copy {
    const char* source;
    char* target;
    size_t bytes;  // of the source
    bool narrows;  // from float64 to float32
};

struct Request {
    Batch batch;
    Rule rule;
    uintptr_t workspace;  // workspace_bytes() on the device, kept from start_count to fill_graph
    int64_t* counts;      // (3, B) on the device, for the atoms, edges and triplets of each structure
    Queue queue;
};

struct Outcome {
    Fault fault;
    int32_t structure;
    int64_t num_edges, num_triplets;
};

// Runs an empty kernel, and throws if the driver or the device cannot.
void probe(int device);

// Gathers the pieces in pinned memory, and queues the copy of the whole.
void upload(const std::vector<Piece>& pieces, char* pinned, char* target, size_t bytes, const Queue& queue);
void copy_on_device(const std::vector<Copy>& copies, const Queue& queue);

size_t workspace_bytes(int32_t num_structures, int32_t num_atoms);
// The links of all edges, and scratch behind them.
int64_t link_words(int64_t num_edges);

// `host_ptr` is a copy of the batch's ptr on the host, or null. The count may stop once past `max_edges`.
void start_count(const Request& request, const int64_t* host_ptr, double max_edges);
// The only wait for the device. The totals come back through the first 32 bytes of `pinned`.
Outcome finish_count(const Request& request, char* pinned);
// For a batch that is given up before that.
void wait_for(const Queue& queue);

template <class Real, class Index>
void fill_graph(const Request& request, const GraphArrays<Real, Index>& arrays, int64_t num_edges);

}  // namespace lazygraph::cuda
