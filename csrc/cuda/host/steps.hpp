// The host's side of one search: which kernels run, on which memory. Torch allocates between the steps.
#pragma once

#include <vector>

#include "cuda/host/gpu.hpp"

namespace lazygraph::cuda {

// A tensor that a search reads or a graph copies. The first five are the geometry of a Structures.
struct Source {
    const char* address;
    size_t bytes;
    bool is_on_host;
};

// Where the copy of a source goes, and whether it narrows from float64 to float32.
struct Destination {
    char* address;
    bool narrows;
};

class Steps {
public:
    Steps(Gpu& gpu, uintptr_t stream, const Rule& rule, std::vector<Source> sources);
    Steps(const Steps&) = delete;
    ~Steps();

    // Of the device memory that `count` needs, which must live until the last step is queued.
    size_t bytes() const { return workspace_bytes_ + upload_bytes_; }

    // Sends all that is on the host in one piece, and counts. The count may stop once past `max_edges`.
    void count(char* memory, Counts counts, double max_edges, bool will_wait);
    // A destination for each source.
    void copy(const std::vector<Destination>& destinations);
    // The only wait for the device, which a padded graph does without.
    Status wait();
    void fill(Outputs outputs);

private:
    void upload(const Stream& stream, char* target);
    void finish_transfers(const Stream& stream);

    Gpu& gpu_;
    const uintptr_t stream_;
    std::vector<Source> sources_;
    Search search_{};
    size_t workspace_bytes_, upload_bytes_ = 0;
    Pinned pinned_;  // held while the device may read or write it
};

}  // namespace lazygraph::cuda
