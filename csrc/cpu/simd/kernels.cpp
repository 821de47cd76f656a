#include "cpu/simd/edges.hpp"
#include "cpu/simd/images.hpp"
#include "cpu/simd/line_graph.hpp"
#include "cpu/simd/search.hpp"

namespace lazygraph::cpu {
namespace {

template <class Real, class Index> constexpr Writers<Real, Index> kWriters{write_edges, write_line_graph};

constexpr Kernels make_kernels(const char* name) {
    return {kWriters<float, int32_t>,
            kWriters<float, int64_t>,
            kWriters<double, int32_t>,
            kWriters<double, int64_t>,
            name,
            list_images,
            screen,
            narrow,
            kth_smallest,
            kth_smallest,
            look_up,
            measure<false>,
            measure<true>};
}

}  // namespace

#ifdef __AVX2__
const Kernels avx2_kernels = make_kernels("avx2");
#else
const Kernels portable_kernels = make_kernels("portable");
#endif

}  // namespace lazygraph::cpu
