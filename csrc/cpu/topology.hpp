// Every edge of a batch in compact form, with the counts that size the outputs.
#pragma once

#include "cpu/search.hpp"
#include "cpu/size_guard.hpp"

namespace lazygraph::cpu {

class Topology {
public:
    // Searches the whole batch. Throws a Refusal if its graph would exceed the limits.
    Topology(const Problem& problem, const Limits& limits);

    int64_t num_edges() const { return edge_ptr.back(); }
    int64_t num_triplets() const { return triplet_ptr.back(); }

    // Under Voronoi. Both directions of an edge get the area that its owner found.
    void write_face_areas(const Outputs& outputs) const;

    Buffer<AtomEdges> atoms;
    // (N + 1) Where each centre's edges start, and the triplets whose first edge is one of those.
    Buffer<int64_t> edge_ptr, triplet_ptr;

private:
    // What the later passes over a structure need of an atom's search, except under Radius.
    struct Reach {
        Neighbor last;
        const double* distances;
    };

    // The edges that an atom selects under Voronoi.
    struct OwnedFaces {
        const Image* ends;
        const double* areas;
    };

    struct Addition {
        int32_t centre;
        bool is_short;
        Image end;
    };

    // An atom's added edges: first how many there are, and then where the next one goes.
    struct Cursors {
        int32_t of_short, of_long;
    };

    // One thread's scratch memory. Aligned so that threads share no cache line.
    struct alignas(64) Share {
        int64_t unrecorded_edges = 0, unrecorded_effort = 0;
        Buffer<Addition> additions;
        Buffer<Cursors> cursors;
        Buffer<double> reverse_distances;
    };

    void connect(int32_t structure, int first_worker, int num_workers);
    void keep(const Selection& selection, int worker);
    void list_missing_reverses(int32_t structure, Range part, Share& share) const;
    void add_listed_edges(const Layout& layout, int worker);
    int32_t count_reverses(int32_t structure, int32_t atom) const;
    void count(int32_t structure, Range part);
    void check_size(const Limits& limits) const;

    const Problem& problem_;
    SizeGuard size_guard_;
    Buffer<Reach> reaches_;
    Buffer<OwnedFaces> owned_faces_;
    std::vector<Workspace> workspaces_;
    std::vector<Share> shares_;
    // All that outlives the search.
    std::vector<Arena<Image>> stored_ends_;
    std::vector<Arena<double>> stored_areas_;
};

}  // namespace lazygraph::cpu
