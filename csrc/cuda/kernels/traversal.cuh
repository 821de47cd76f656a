// How a warp visits everything near its centre.
//
// Along each axis, the images of an atom that can be within reach form a window of fixed length, which
// starts where that atom's fraction says. The lanes form a tile of atoms by places in that window, so that
// a warp is full both in a cell of one atom and in a cell of thousands.
#pragma once

#include "cuda/kernels/warp.cuh"

namespace lazygraph::cuda {

class Surroundings {
public:
    __device__ Surroundings(const Search& search, int32_t centre)
        : search_(search),
          centre_(centre),
          structure_(search.structure_of[centre]),
          layout_(search.layouts[structure_]) {}

    __device__ const Layout& layout() const { return layout_; }
    __device__ const Rows<double>& cell() const { return search_.batch.cells[structure_]; }
    __device__ void refuse(Fault fault) const { cuda::refuse(search_, fault, structure_); }

    __device__ Vec3d vector_to(const Neighbor& neighbor) const {
        const Vec3d* positions = search_.batch.positions;
        return edge_vector(positions[centre_], positions[neighbor.atom], neighbor.shift, cell());
    }

    __device__ Neighbor reverse(const Neighbor& neighbor) const {
        return reverse_of(search_.rule, search_.batch.positions, cell(), centre_, neighbor);
    }

    // Calls visit(found, neighbor) in all lanes at once. Each pair within `radius` is found exactly once,
    // with its exact distance, and so are a few just beyond. A pair beyond its own cutoff is not. Returns
    // false if it refuses the radius.
    template <class Visit> __device__ bool for_each_within(double radius, const Visit& visit) const {
        radius = lesser(radius, final_radius(layout_, search_.rule));
        radius += screening_margin(layout_, radius);
        // The first radius has passed this check, which costs six divisions in float64.
        const Fault fault = radius <= layout_.first_radius ? Fault::none : check_radius(layout_, radius);
        if (fault != Fault::none) return refuse(fault), false;

        // These are alike in all lanes. In registers they would cost each lane 34, and so limit occupancy.
        __shared__ Screen screens[kWarpsPerBlock];
        __shared__ Rectangle rectangles[kWarpsPerBlock];
        Screen& screen = screens[warp_in_block()];
        Rectangle& near = rectangles[warp_in_block()];
        __syncwarp();  // an earlier search may still read them
        if (lane() == 0) screen = make_screen(radius), near = buckets_near(screen);
        __syncwarp();

        const int32_t places = screen.window[0] * screen.window[1] * screen.window[2];
        int place_bits = 0;
        while (1 << place_bits < lesser(places, kWarpSize)) ++place_bits;

        for (int32_t first_place = 0; first_place < places; first_place += 1 << place_bits) {
            const int32_t place = first_place + (lane() & ((1 << place_bits) - 1));
            const Vec3f offset =
                Shift{{place / screen.window[2] / screen.window[1],
                       place / screen.window[2] % screen.window[1], place % screen.window[2]}}
                    .as<float>();
            for (int32_t part = 0; part < near.parts; ++part) {
                int32_t begin, end;
                find_points(near, part, begin, end);
                for (; begin < end; begin += kWarpSize >> place_bits) {
                    const int32_t slot = begin + (lane() >> place_bits);
                    Neighbor neighbor{};
                    const bool found =
                        place < places && slot < end && test(screen, search_.points[slot], offset, neighbor);
                    visit(found, neighbor);
                }
            }
        }
        return true;
    }

private:
    struct alignas(16) Screen {
        Rows<float> basis;
        Vec3f centre, reach;  // as fractions
        Shift window;
        Vec3<bool> periodic;
        float radius_squared;
        const double* cutoffs;
    };

    // Buckets from `first` on along each axis. Each row along the last axis is one range of points, or
    // two where it wraps around the table.
    struct Rectangle {
        Vec3<int32_t> first, span, size;
        int32_t parts;
        bool binned, wraps;
    };

    __device__ Screen make_screen(double radius) const {
        const Frame& frame = layout_.frame;
        Screen screen;
        screen.centre = search_.sites[centre_].fraction.as<float>();
        screen.periodic = frame.periodic;
        screen.radius_squared = float(radius * radius);
        screen.cutoffs = search_.rule.cutoffs_from(search_.batch.numbers[centre_]);
        for (int axis = 0; axis < 3; ++axis) {
            screen.basis[axis] = frame.basis[axis].as<float>();
            screen.reach[axis] =
                lesser(float(radius) / float(frame.height[axis]), float(layout_.most_cells[axis]));
            screen.window[axis] = frame.periodic[axis] ? int32_t(2 * screen.reach[axis]) + 1 : 1;
        }
        return screen;
    }

    __device__ Rectangle buckets_near(const Screen& screen) const {
        const Grid& grid = search_.grids[structure_];
        Rectangle near{{}, grid.size, grid.size, 1, grid.binned, false};
        if (!grid.binned) return near;
        for (int axis = 0; axis < 3; ++axis) {
            const double centre = screen.centre[axis], reach = screen.reach[axis];
            if (2 * reach * grid.bins_per_fraction[axis] >= grid.size[axis]) continue;
            const int64_t first = grid.bin(axis, centre - reach);
            near.first[axis] = grid.fold(axis, first);
            near.span[axis] = lesser(grid.size[axis], int32_t(grid.bin(axis, centre + reach) - first + 1));
        }
        near.wraps = near.first[2] + near.span[2] > near.size[2];
        near.parts = (near.span[0] * near.span[1]) << near.wraps;
        return near;
    }

    __device__ void find_points(const Rectangle& near, int32_t part, int32_t& begin, int32_t& end) const {
        begin = layout_.first_atom, end = begin + layout_.num_atoms;
        if (!near.binned) return;
        const auto wrap = [&](int axis, int32_t step) {
            const int32_t index = near.first[axis] + step;
            return index < near.size[axis] ? index : index - near.size[axis];
        };
        const int32_t row = part >> near.wraps, stop = near.first[2] + near.span[2];
        const bool is_wrapped_part = near.wraps && part & 1;
        const int32_t* ptr = search_.bucket_ptr + layout_.first_atom;
        const int32_t* row_ptr =
            ptr + (wrap(0, row / near.span[1]) * near.size[1] + wrap(1, row % near.span[1])) * near.size[2];
        const int32_t base = layout_.first_atom - ptr[0];
        begin = base + row_ptr[is_wrapped_part ? 0 : near.first[2]];
        end = base + row_ptr[is_wrapped_part ? stop - near.size[2] : lesser(stop, near.size[2])];
    }

    // Screens one image in float32, and measures it in float64 if it passes.
    __device__ bool test(const Screen& screen, Point point, Vec3f offset, Neighbor& neighbor) const {
        const Vec3f apart = point.fraction - screen.centre;
        Vec3f image;
        for (int axis = 0; axis < 3; ++axis)
            image[axis] = screen.periodic[axis] ? ceilf(-screen.reach[axis] - apart[axis]) + offset[axis] : 0;
        const Vec3f vector = combine(apart + image, screen.basis);
        if (!(dot(vector, vector) <= screen.radius_squared)) return false;
        if (search_.rule.skip_own_images && point.atom == centre_) return false;

        const Vec3d* positions = search_.batch.positions;
        const Shift shift = combine(image.as<double>(), layout_.frame.steps).as<int32_t>() +
                            (search_.sites[centre_].home - search_.sites[point.atom].home);
        neighbor = {pair_distance(search_.rule, positions[centre_], positions[point.atom], shift, cell()),
                    point.atom, shift};
        return is_within_pair_cutoff(screen.cutoffs, search_.batch.numbers, neighbor);
    }

    const Search& search_;
    const int32_t centre_, structure_;
    const Layout& layout_;
};

}  // namespace lazygraph::cuda
