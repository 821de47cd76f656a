#include "cpu/symmetry.hpp"

#include "cpu/memory.hpp"
#include "cpu/threads.hpp"
#include "geometry/symmetry.hpp"
#include "reduction_binding.hpp"

namespace lazygraph::cpu {
namespace {

// Each structure is one thread's, so nothing need be atomic.
struct OneThread {
    template <class Work> static LG_INLINE void each(int32_t count, const Work& work) {
        for (int32_t member = 0; member < count; ++member) work(member);
    }

    template <class Work> static LG_INLINE int32_t sum(int32_t count, const Work& work) {
        int32_t total = 0;
        for (int32_t member = 0; member < count; ++member) total += work(member);
        return total;
    }

    template <class Test, class Store>
    static LG_INLINE void number(int32_t count, const Test& test, const Store& store) {
        for (int32_t member = 0, number = 0; member < count; ++member)
            if (test(member)) store(member, number++);
    }

    static int32_t claim(int32_t& slot, int32_t member) {
        return slot == kEmpty ? std::exchange(slot, member) : slot;
    }

    static void lower(int32_t& target, int32_t value) { target = lesser(target, value); }
    static void raise(int32_t& target, int32_t value) { target = greater(target, value); }
    static void add(int64_t& target, uint64_t value) { target = int64_t(uint64_t(target) + value); }
};

// Calls step(batch, structure, scratch_for) for each structure, without the GIL.
template <class Step> void for_each_structure(nb::handle reduction, int threads, const Step& step) {
    const Reduction batch = read_reduction(reduction);
    const nb::gil_scoped_release unlocked;
    Interruption never([] { return false; });  // It takes a few times as long as the build did.
    std::vector<Buffer<char>> scratches(threads);
    parallel_for(threads, batch.num_structures, [&](int64_t structure, int worker) {
        step(batch, int32_t(structure), [&](const Ranges& ranges) {
            Buffer<char>& scratch = scratches[worker];
            const size_t bytes = size_t(ranges.num_members()) * Reduction::kBytesPerMember;
            if (scratch.size() < bytes) scratch = Buffer<char>(bytes);
            return scratch.data();
        });
    });
}

}  // namespace

void define_symmetry(nb::module_& module) {
    module.def("find_classes", [](nb::handle reduction, int threads) {
        for_each_structure(reduction, threads,
                           [](const auto&... given) { find_classes_of<OneThread>(given...); });
    });
    module.def("write_classes", [](nb::handle reduction, int threads) {
        for_each_structure(reduction, threads,
                           [](const auto&... given) { write_classes_of<OneThread>(given...); });
    });
}

}  // namespace lazygraph::cpu
