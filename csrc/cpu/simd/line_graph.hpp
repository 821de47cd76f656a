// The inner loops of the line graph. For kernels.cpp alone.
#pragma once

#include <type_traits>

#include "cpu/simd/kernels.hpp"
#include "cpu/simd/packs.hpp"

namespace lazygraph::cpu {
namespace {

// The successors of most edges, so that few take a second turn of a loop.
constexpr int kSlots = 16;

// The triplets of one edge: `count` edges from `first_successor` on, passing over the one at `skip`.
struct Link {
    int64_t edge, first_successor;
    int32_t count, skip;
};
constexpr int32_t kNoSkip = INT32_MAX;

// A bit for each of `count` tags, at most kSlots, that equals `tag`.
unsigned match_tags(const uint32_t* tags, int32_t count, uint32_t tag) {
    unsigned bits = 0;
    for (int at = 0; at < kSlots; at += kFloatLanes) bits |= lane_bits(load(tags + at) == tag) << at;
    return bits & ((1u << count) - 1);
}

bool is_one_bit(unsigned bits) { return (bits ^ (bits - 1)) > bits - 1; }

// The place of `wanted` among an atom's short edges, or kNoSkip.
__attribute__((noinline)) int32_t find_edge(const AtomEdges& edges, const uint32_t* tags, uint32_t tag,
                                            Image wanted) {
    for (int32_t begin = 0; begin < edges.num_short; begin += kSlots) {
        const int32_t count = lesser(kSlots, edges.num_short - begin);
        for (unsigned bits = match_tags(tags + begin, count, tag); bits; bits &= bits - 1) {
            const int32_t at = begin + __builtin_ctz(bits);
            if (edges.ends[at].atom == wanted.atom && edges.ends[at].shift == wanted.shift) return at;
        }
    }
    return kNoSkip;
}

// Calls visit(link) for each short edge of an atom.
template <Exclude kExclude, class Real, class Index, class Visit>
LG_INLINE void for_each_link(const AtomRun<Real, Index>& run, int32_t atom, const Visit& visit) {
    prefetch_edges_ahead(run.edges, atom, run.batch.num_atoms);
    const Image* end = run.edges[atom].ends;
    const int64_t short_end = run.edge_ptr[atom] + run.edges[atom].num_short;
    for (int64_t edge = run.edge_ptr[atom]; edge < short_end; ++edge, ++end) {
        const int32_t neighbor = end->atom;
        Link link{edge, run.edge_ptr[neighbor], run.edges[neighbor].num_short, kNoSkip};
        if (kExclude == Exclude::same && neighbor == atom)
            link.skip = int32_t(edge - link.first_successor), --link.count;
        if (kExclude == Exclude::reverse) {
            const uint32_t* tags = run.tags + link.first_successor;
            const uint32_t tag = uint32_t(atom) + uint32_t(neighbor) - run.tags[edge];
            const unsigned bits = link.count <= kSlots ? match_tags(tags, link.count, tag) : 0;
            // Where the reverse is sure to be there, a single match needs no look at the edge itself.
            if (__builtin_expect(run.rule.symmetric && is_one_bit(bits), 1)) {
                link.skip = __builtin_ctz(bits), --link.count;
            } else {
                link.skip = find_edge(run.edges[neighbor], tags, tag, {atom, -end->shift});
                link.count -= link.skip != kNoSkip;
            }
        }
        visit(link);
    }
}

template <Exclude kExclude, class Real, class Index> void write_links(const AtomRun<Real, Index>& run) {
    const Links links = run.out.links;
    int64_t triplet = run.triplet_ptr[run.atoms.begin];
    const auto write = [&](Link link) {
        links.first_successor[link.edge] = link.first_successor;
        links.skipped[link.edge] = link.skip == kNoSkip ? kNothingSkipped : link.first_successor + link.skip;
        links.triplet_end[link.edge] = triplet += link.count;
    };
    for (int32_t atom = run.atoms.begin; atom < run.atoms.end; ++atom) {
        for_each_link<kExclude>(run, atom, write);
        for (int64_t edge = run.edge_ptr[atom] + run.edges[atom].num_short; edge < run.edge_ptr[atom + 1];
             ++edge)
            write({edge, 0, 0, kNoSkip});
    }
}

// Row `skip` counts from zero and passes over `skip`.
template <class Index> struct SkippingRows {
    Index rows[kSlots + 1][kSlots] = {};
    constexpr SkippingRows() {
        for (int skip = 0; skip <= kSlots; ++skip)
            for (int slot = 0; slot < kSlots; ++slot) rows[skip][slot] = slot + (slot >= skip);
    }
};
template <class Index> alignas(64) constexpr SkippingRows<Index> kSkipping;

// Fills kSlots triplets, whatever the link's count.
template <bool kMaySkip, class Real, class Index>
LG_INLINE void write_slots(const AtomRun<Real, Index>& run, int64_t triplet, int64_t edge, int64_t successor,
                           int32_t skip) {
    using Slot = std::conditional_t<sizeof(Real) == 4, int32_t, int64_t>;
    const Index* offsets = kSkipping<Index>.rows[skip];
    const Real *x = run.directions[0], *y = run.directions[1], *z = run.directions[2];
    const Pack<Real> back_x = -splat(x[edge]), back_y = -splat(y[edge]), back_z = -splat(z[edge]);
    for (int at = 0; at < kSlots; at += kLanes<Index>)
        store(run.out.first + triplet + at, splat(Index(edge)));
    for (int at = 0; at < kSlots; at += kLanes<Index>)
        store(run.out.second + triplet + at, load(offsets + at) + Index(successor));
    for (int at = 0; at < kSlots; at += kLanes<Real>) {
        const Mask<Real> is_before = Mask<Real>(lane_numbers<Slot>() + at < skip);
        const auto onward = [&](const Real* axis) {
            if (!kMaySkip) return load(axis + successor + at);
            return is_before ? load(axis + successor + at) : load(axis + successor + at + 1);
        };
        store(run.out.cosines + triplet + at,
              clamp_to_one(back_x * onward(x) + back_y * onward(y) + back_z * onward(z)));
    }
}

// For the last triplets of a run, where whole vectors would spill into the next run.
template <class Real, class Index>
__attribute__((noinline)) void write_one_by_one(const AtomRun<Real, Index>& run, int64_t triplet, Link link) {
    const auto direction = [&](int64_t edge) {
        return Vec3<Real>{{run.directions[0][edge], run.directions[1][edge], run.directions[2][edge]}};
    };
    for (int32_t at = 0; at < link.count; ++at) {
        const int64_t second = link.first_successor + at + (at >= link.skip);
        const Real cosine = dot(-direction(link.edge), direction(second));
        run.out.first[triplet + at] = Index(link.edge);
        run.out.second[triplet + at] = Index(second);
        run.out.cosines[triplet + at] = greater(Real(-1), lesser(Real(1), cosine));
    }
}

template <Exclude kExclude, class Real, class Index>
void write_triplets(const AtomRun<Real, Index>& shared_run) {
    const AtomRun<Real, Index> run = shared_run;  // a copy, which the stores below cannot alias
    // Whole vectors overrun an edge's triplets, and the next edge writes over the excess.
    const int64_t vectors_end = run.triplet_ptr[run.atoms.end] - kSlots;
    int64_t triplet = run.triplet_ptr[run.atoms.begin];
    for (int32_t atom = run.atoms.begin; atom < run.atoms.end; ++atom) {
        for_each_link<kExclude>(run, atom, [&](Link link) __attribute__((always_inline)) {
            if (__builtin_expect(triplet + link.count > vectors_end, 0)) {
                write_one_by_one(shared_run, triplet, link);
            } else if (kExclude != Exclude::reverse && link.skip == kNoSkip) {
                write_slots<false>(run, triplet, link.edge, link.first_successor, kSlots);
                for (int32_t done = kSlots; __builtin_expect(done < link.count, 0); done += kSlots)
                    write_slots<false>(run, triplet + done, link.edge, link.first_successor + done, kSlots);
            } else {
                write_slots<true>(run, triplet, link.edge, link.first_successor, lesser(link.skip, kSlots));
                for (int32_t done = kSlots; __builtin_expect(done < link.count, 0); done += kSlots)
                    write_slots<true>(run, triplet + done, link.edge, link.first_successor + done,
                                      greater(0, lesser(link.skip - done, kSlots)));
            }
            triplet += link.count;
        });
    }
}

template <class Real, class Index> void write_line_graph(const AtomRun<Real, Index>& run) {
    const bool has_triplets = run.out.cosines != nullptr;
    switch (run.rule.exclude) {
        case Exclude::nothing:
            return has_triplets ? write_triplets<Exclude::nothing>(run) : write_links<Exclude::nothing>(run);
        case Exclude::reverse:
            return has_triplets ? write_triplets<Exclude::reverse>(run) : write_links<Exclude::reverse>(run);
        case Exclude::same:
            return has_triplets ? write_triplets<Exclude::same>(run) : write_links<Exclude::same>(run);
    }
}

}  // namespace
}  // namespace lazygraph::cpu
