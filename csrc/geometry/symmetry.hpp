// The classes of one structure's atoms, edges and triplets, by colour refinement (Weisfeiler and Leman).
//
// Classes are split until the members of each have equal values, and the same classes before and after them.
// Keys are compared whole. The one hash that is trusted is the 64-bit sum that stands for the classes around
// a member, so a member joins a wrong class with odds of 2^-64.
//
// A class is named by its first member and all sums are of integers, so no result depends on the order in
// which threads run. `Threads` is one thread of the CPU, or a block of the GPU. It offers:
//   each(count, work)           calls work(member) for all members, and waits for them
//   sum(count, work)            likewise, and returns the sum of the results
//   number(count, test, store)  calls store(member, n) for the n-th member that passes the test
//   claim, lower, raise, add    atomic changes; `claim` fills a slot that is kEmpty, and returns what it held
#pragma once

#include "geometry/reduction.hpp"

namespace lazygraph {

constexpr int32_t kEmpty = -1;

// Where a structure's members lie in the batch.
struct MemberRange {
    int64_t begin, end;

    LG_INLINE MemberRange(const int64_t* stops, int32_t structure)
        : begin(structure ? stops[structure - 1] : 0), end(stops[structure]) {}

    LG_INLINE bool is_within(int64_t count) const { return 0 <= begin && begin <= end && end <= count; }
    LG_INLINE bool holds(int64_t index) const { return begin <= index && index < end; }
    LG_INLINE int32_t size() const { return int32_t(end - begin); }
};

struct Ranges {
    MemberRange atoms, edges, triplets;

    LG_INLINE Ranges(const Reduction& batch, int32_t structure)
        : atoms(batch.atoms.stops, structure),
          edges(batch.edges.stops, structure),
          triplets(batch.triplets.stops, structure) {}

    LG_INLINE int64_t members_before() const { return atoms.begin + edges.begin + triplets.begin; }
    LG_INLINE int64_t num_members() const { return atoms.end + edges.end + triplets.end - members_before(); }

    LG_INLINE bool are_valid(const Reduction& batch) const {
        return atoms.is_within(batch.atoms.count) && edges.is_within(batch.edges.count) &&
               triplets.is_within(batch.triplets.count) && num_members() <= Reduction::kMostMembers;
    }
};

// The finalizer of SplitMix64, which is one to one.
LG_INLINE unsigned long long scramble(unsigned long long bits) {
    bits = (bits ^ (bits >> 30)) * 0xbf58476d1ce4e5b9;
    bits = (bits ^ (bits >> 27)) * 0x94d049bb133111eb;
    return bits ^ (bits >> 31);
}

LG_INLINE int64_t pack(int32_t high, int32_t low) { return int64_t(high) << 32 | low; }

// Members with equal keys form a class.
struct alignas(16) Key {
    int64_t group, detail;

    LG_INLINE bool operator==(const Key& other) const {
        return group == other.group && detail == other.detail;
    }

    LG_INLINE uint32_t slot_among(uint32_t slots) const {
        const unsigned long long hash = scramble(0x9e3779b97f4a7c15ull * group + detail);
        return uint32_t((hash >> 32) * slots >> 32);
    }
};

// Values are counted in steps, and sorted into bins that are half as wide as the tolerance.
struct Bins {
    static constexpr int kBitsOfSteps = 16;
    static constexpr int32_t kSteps = 1 << kBitsOfSteps, kStepsInTolerance = 2 * kSteps;
    static constexpr int64_t kLastBin = int64_t(1) << 46;

    double steps_per_unit;

    // A value past the last bin, as any is under a tolerance of zero, equals only itself. So does NaN.
    LG_INLINE int64_t bin_of(double value, int32_t& step) const {
        const double steps = value * steps_per_unit;
        if (fabs(steps) < double(kLastBin) * kSteps) {
            const int64_t whole = int64_t(steps);
            step = int32_t(whole & (kSteps - 1));
            return whole >> kBitsOfSteps;
        }
        step = 0;
        if (value != value) return INT64_MAX;
        value += 0.0;  // which turns -0 into 0
        int64_t bits;
        memcpy(&bits, &value, sizeof bits);
        return bits;
    }
};

template <class Threads> class Refinement {
public:
    LG_INLINE Refinement(const Reduction& batch, const Ranges& ranges, char* scratch)
        : batch_(batch), ranges_(ranges), capacity_(int32_t(ranges.num_members())), scratch_(scratch) {}

    // Returns false, and does nothing more, if an edge or a triplet leaves the structure.
    LG_INLINE bool find_classes(int32_t structure) const {
        const Partition atoms{batch_.atoms, ranges_.atoms, classes()};
        const Partition edges{batch_.edges, ranges_.edges, atoms.classes + atoms.size()};
        const Partition triplets{batch_.triplets, ranges_.triplets, edges.classes + edges.size()};
        if (has_stray_ends(edges, atoms) || has_stray_ends(triplets, edges)) return false;
        if (!refine(atoms, edges, triplets)) keep_apart(atoms), keep_apart(edges), keep_apart(triplets);
        store(atoms, structure), store(edges, structure), store(triplets, structure);
        return true;
    }

private:
    // A round carries news one edge further. This keeps the time linear for a chain of any length.
    static constexpr int kMostRounds = 256;
    // Most searches of the table are for keys that it lacks, and end at the first empty slot.
    static constexpr int kSlotsPerMember = 4;

    struct Partition {
        const Members& members;
        const MemberRange& range;
        int32_t* classes;

        LG_INLINE int32_t size() const { return range.size(); }

        // The atom or edge, among `owners`, at one side of an edge or triplet.
        LG_INLINE int32_t end(int32_t member, int side, const Partition& owners) const {
            return int32_t(members.ends[side * members.count + range.begin + member] - owners.range.begin);
        }

        LG_INLINE int64_t classes_of_ends(int32_t member, const Partition& owners) const {
            return pack(owners.classes[end(member, 0, owners)], owners.classes[end(member, 1, owners)]);
        }

        LG_INLINE double column(int32_t member, int32_t column) const {
            return members.columns[(range.begin + member) * members.num_columns + column];
        }
    };

    // Returns false if the rounds run out before the classes are stable.
    LG_INLINE bool refine(const Partition& atoms, const Partition& edges, const Partition& triplets) const {
        split(atoms, [&](int32_t atom) { return Key{0, batch_.numbers[atoms.range.begin + atom]}; });
        split_by_columns(atoms);
        split_by_ends_and_values(edges, atoms);
        int32_t atom_classes = count_classes(atoms);
        bool has_read_cosines = false;
        for (int round = 0; round < kMostRounds; ++round) {
            // The triplets are most of the work, so they wait until the edges tell the atoms nothing new.
            split_by_surroundings(atoms, edges);
            if (const int32_t count = count_classes(atoms); count > atom_classes) {
                atom_classes = count;
                continue;
            }
            split_by_ends(edges, atoms);
            const int32_t edge_classes = count_classes(edges);
            if (edge_classes == edges.size()) return keep_apart(triplets), true;
            has_read_cosines ? split_by_ends(triplets, edges) : split_by_ends_and_values(triplets, edges);
            has_read_cosines = true;
            split_by_surroundings(edges, triplets);
            if (count_classes(edges) == edge_classes) return true;
        }
        return false;
    }

    LG_INLINE void split_by_ends(const Partition& part, const Partition& owners) const {
        split(part, [&](int32_t member) {
            return Key{part.classes_of_ends(member, owners), part.classes[member]};
        });
    }

    LG_INLINE void split_by_ends_and_values(const Partition& part, const Partition& owners) const {
        split_by_values(
            part, [&](int32_t member) { return part.classes_of_ends(member, owners); },
            [&](int32_t member) { return part.members.values[part.range.begin + member]; });
        split_by_columns(part);
    }

    // Splits atoms by their edges, or edges by their triplets, coming and going.
    LG_INLINE void split_by_surroundings(const Partition& owners, const Partition& part) const {
        Threads::each(owners.size(), [&](int32_t owner) { keys()[owner] = {owners.classes[owner], 0}; });
        Threads::each(part.size(), [&](int32_t member) {
            const int32_t from = part.end(member, 0, owners), to = part.end(member, 1, owners);
            const int32_t kind = 2 * part.classes[member] + 1;
            Threads::add(keys()[from].detail, scramble(pack(owners.classes[to], kind)));
            Threads::add(keys()[to].detail, scramble(pack(owners.classes[from], kind + 1)));
        });
        group_equal_keys(owners);
    }

    LG_INLINE void split_by_columns(const Partition& part) const {
        const int32_t num_columns = part.members.num_columns;
        if (num_columns == 0 || !is_spread(part, 0, num_columns)) return;
        for (int32_t column = 0; column < num_columns; ++column)
            if (is_spread(part, column, column + 1))
                split_by_values(
                    part, [&](int32_t member) { return part.classes[member]; },
                    [&](int32_t member) { return part.column(member, column); });
    }

    // False if no class can be wider than the tolerance in these columns.
    LG_INLINE bool is_spread(const Partition& part, int32_t begin, int32_t end) const {
        return Threads::sum(part.size(), [&](int32_t member) {
            bool is_near = true;
            for (int32_t column = begin; column < end; ++column)
                is_near &= fabs(part.column(member, column) - part.column(part.classes[member], column)) <=
                           batch_.tolerance / 2;
            return !is_near;
        });
    }

    // Within each group, a class is a largest cluster of values, by single linkage, that is narrower than the
    // tolerance. So values cannot chain, and a bin's border does not part two that differ by rounding.
    template <class GroupOf, class ValueOf>
    LG_INLINE void split_by_values(const Partition& part, const GroupOf& group_of,
                                   const ValueOf& value_of) const {
        const Bins bins{batch_.tolerance > 0 ? Bins::kStepsInTolerance / batch_.tolerance : infinity()};
        split(part, [&](int32_t member) {
            const int64_t bin = bins.bin_of(value_of(member), lowest()[member]);
            highest()[member] = lowest()[member];
            return Key{group_of(member), bin};
        });
        Threads::each(part.size(), [&](int32_t member) {
            const int32_t first = part.classes[member];
            Threads::lower(lowest()[first], lowest()[member]);
            Threads::raise(highest()[first], highest()[member]);
        });
        Threads::each(part.size(), [&](int32_t member) {
            if (part.classes[member] == member) clusters()[member] = find_cluster(member, slots_for(part));
        });
        Threads::each(part.size(),
                      [&](int32_t member) { part.classes[member] = clusters()[part.classes[member]]; });
    }

    // Grows an interval from the bin that `first` names, always across the narrower gap. It is a cluster
    // whenever both gaps around it are wider than all within. Returns the first member of the last cluster.
    LG_INLINE int32_t find_cluster(int32_t first, uint32_t slots) const {
        const int64_t bin = keys()[first].detail;
        if (bin <= -Bins::kLastBin || bin >= Bins::kLastBin) return first;
        const auto step = [&](int32_t member, const int32_t* steps) {
            return int32_t(keys()[member].detail - bin) * Bins::kSteps + steps[member];
        };
        int32_t cluster = first, widest_gap = -1, low = lowest()[first], high = highest()[first];
        int32_t below = next_bin(first, -1, slots), above = next_bin(first, 1, slots);
        while (true) {
            const int32_t gap_below = below == kEmpty ? INT32_MAX : low - step(below, highest());
            const int32_t gap_above = above == kEmpty ? INT32_MAX : step(above, lowest()) - high;
            const int32_t gap = lesser(gap_below, gap_above);
            if (gap > widest_gap) cluster = first, widest_gap = gap;
            if (gap == INT32_MAX) return cluster;
            if (gap == gap_below) {
                first = lesser(first, below), low = step(below, lowest());
                below = next_bin(below, -1, slots);
            } else {
                first = lesser(first, above), high = step(above, highest());
                above = next_bin(above, 1, slots);
            }
            if (high - low >= Bins::kStepsInTolerance) return cluster;
        }
    }

    // The first member of the next bin that has any. Past two bins, the gap is over the tolerance.
    LG_INLINE int32_t next_bin(int32_t member, int direction, uint32_t slots) const {
        Key key = keys()[member];
        for (int tries = 0; tries < 2; ++tries) {
            key.detail += direction;
            for (uint32_t slot = key.slot_among(slots); table()[slot] != kEmpty;
                 slot = next_slot(slot, slots))
                if (keys()[table()[slot]] == key) return table()[slot];
        }
        return kEmpty;
    }

    template <class KeyOf> LG_INLINE void split(const Partition& part, const KeyOf& key_of) const {
        Threads::each(part.size(), [&](int32_t member) { keys()[member] = key_of(member); });
        group_equal_keys(part);
    }

    // Leaves the first member with each key in the hash table.
    LG_INLINE void group_equal_keys(const Partition& part) const {
        const uint32_t slots = slots_for(part);
        Threads::each(int32_t(slots), [&](int32_t slot) { table()[slot] = kEmpty; });
        Threads::each(part.size(), [&](int32_t member) {
            const Key key = keys()[member];
            uint32_t slot = key.slot_among(slots);
            for (int32_t other; (other = Threads::claim(table()[slot], member)) != kEmpty;) {
                if (keys()[other] == key) {
                    Threads::lower(table()[slot], member);
                    break;
                }
                slot = next_slot(slot, slots);
            }
            part.classes[member] = int32_t(slot);
        });
        Threads::each(part.size(),
                      [&](int32_t member) { part.classes[member] = table()[part.classes[member]]; });
    }

    LG_INLINE static uint32_t slots_for(const Partition& part) {
        return kSlotsPerMember * uint32_t(part.size());
    }
    LG_INLINE static uint32_t next_slot(uint32_t slot, uint32_t slots) {
        return slot + 1 == slots ? 0 : slot + 1;
    }

    LG_INLINE static int32_t count_classes(const Partition& part) {
        return Threads::sum(part.size(), [&](int32_t member) { return part.classes[member] == member; });
    }

    LG_INLINE static void keep_apart(const Partition& part) {
        Threads::each(part.size(), [&](int32_t member) { part.classes[member] = member; });
    }

    LG_INLINE static bool has_stray_ends(const Partition& part, const Partition& owners) {
        return Threads::sum(part.size(), [&](int32_t member) {
            const int64_t at = part.range.begin + member;
            return !owners.range.holds(part.members.ends[at]) ||
                   !owners.range.holds(part.members.ends[part.members.count + at]);
        });
    }

    LG_INLINE static void store(const Partition& part, int32_t structure) {
        const int32_t count = Threads::sum(part.size(), [&](int32_t member) {
            part.members.classes.set(part.range.begin + member, part.classes[member]);
            return part.classes[member] == member;
        });
        Threads::each(1, [&](int32_t) { part.members.class_counts[structure] = count; });
    }

    // The arrays in the scratch memory, which take Reduction::kBytesPerMember together.
    LG_INLINE Key* keys() const { return reinterpret_cast<Key*>(scratch_); }
    LG_INLINE int32_t* table() const { return reinterpret_cast<int32_t*>(keys() + capacity_); }
    LG_INLINE int32_t* lowest() const {
        return table() + kSlotsPerMember * int64_t(capacity_);
    }  // step in a bin
    LG_INLINE int32_t* highest() const { return lowest() + capacity_; }
    LG_INLINE int32_t* clusters() const { return highest() + capacity_; }
    LG_INLINE int32_t* classes() const { return clusters() + capacity_; }

    const Reduction& batch_;
    const Ranges& ranges_;
    const int32_t capacity_;
    char* const scratch_;
};

// Numbers one structure's classes through the batch, and writes a row for each.
// `owners` are the atoms of edges or the edges of triplets, whose classes are numbered already.
template <class Threads>
LG_INLINE void write_rows(const Members& members, const Members* owners, double tolerance, int32_t structure,
                          char* scratch) {
    const MemberRange range(members.stops, structure), rows(members.class_stops, structure);
    // Offsets from the first member's value, in units of 2^-30 of the tolerance.
    int64_t* const offsets = reinterpret_cast<int64_t*>(scratch);
    int32_t* const numbers = reinterpret_cast<int32_t*>(offsets + range.size());
    const double unit = tolerance / (1 << 30), per_unit = 1 / greater(unit, 1e-300);
    const auto first_of = [&](int32_t member) { return int32_t(members.classes[range.begin + member]); };
    Threads::number(
        range.size(), [&](int32_t member) { return first_of(member) == member; },
        [&](int32_t member, int32_t number) {
            numbers[member] = number, offsets[number] = 0;
            members.first_members[rows.begin + number] = range.begin + member;
            members.multiplicity[rows.begin + number] = 0;
        });
    Threads::each(range.size(), [&](int32_t member) {
        const int32_t first = first_of(member), number = numbers[first];
        members.classes.set(range.begin + member, rows.begin + number);
        Threads::add(members.multiplicity[rows.begin + number], 1);
        if (!owners) return;
        const double offset = members.values[range.begin + member] - members.values[range.begin + first];
        if (fabs(offset) <= tolerance) Threads::add(offsets[number], int64_t(offset * per_unit));  // not NaN
    });
    if (!owners) return;
    Threads::each(rows.size(), [&](int32_t number) {
        const int64_t row = rows.begin + number, first = members.first_members[row];
        for (int side = 0; side < 2; ++side)
            members.class_ends.set(side * members.num_classes + row,
                                   owners->classes[members.ends[side * members.count + first]]);
        members.means.set(row, members.values[first] + unit * offsets[number] / members.multiplicity[row]);
    });
}

// The two steps for one structure. Between them the host sums the counts, and torch allocates.
// `scratch_for(ranges)` gives the structure's scratch memory.
template <class Threads, class ScratchFor>
LG_INLINE void find_classes_of(const Reduction& batch, int32_t structure, const ScratchFor& scratch_for) {
    const Ranges ranges(batch, structure);
    const bool is_found = ranges.are_valid(batch) &&
                          Refinement<Threads>(batch, ranges, scratch_for(ranges)).find_classes(structure);
    Threads::each(1, [&](int32_t) { batch.is_refused[structure] = !is_found; });
}

template <class Threads, class ScratchFor>
LG_INLINE void write_classes_of(const Reduction& batch, int32_t structure, const ScratchFor& scratch_for) {
    char* const scratch = scratch_for(Ranges(batch, structure));
    write_rows<Threads>(batch.atoms, nullptr, batch.tolerance, structure, scratch);
    write_rows<Threads>(batch.edges, &batch.atoms, batch.tolerance, structure, scratch);
    write_rows<Threads>(batch.triplets, &batch.edges, batch.tolerance, structure, scratch);
}

}  // namespace lazygraph
