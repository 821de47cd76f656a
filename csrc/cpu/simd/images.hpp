// The inner loop that lists periodic images. For kernels.cpp alone.
#pragma once

#include "cpu/simd/columns.hpp"

namespace lazygraph::cpu {
namespace {

// The cells along one axis in which an atom's image lies in the window.
Range cells_within(double fraction, double low, double high, bool periodic) {
    const double below = fraction - low, above = high - fraction;
    return periodic ? Range{-round_down(below), round_down(above) + 1} : Range{0, below >= 0 && above >= 0};
}

// The images along the third axis share a vector.
int32_t list_images(const Frame& shared_frame, const Interval<Vec3d>& shared_window, const Site* sites,
                    Range atoms, Cloud cloud) {
    const Vec3<bool> periodic = shared_frame.periodic;  // copies, which the stores below cannot alias
    const Interval<Vec3d> window = shared_window;
    const Rows<Column<double>> basis = in_every_lane(shared_frame.basis);
    PackedImage steps[3];
    for (int axis = 0; axis < 3; ++axis) steps[axis] = pack_image(0, shared_frame.steps[axis].as<int32_t>());

    int64_t size = 0;
    for (int32_t atom = atoms.begin; atom < atoms.end; ++atom) {
        const Vec3d fraction = sites[atom].fraction;
        Range cells[3];
        for (int axis = 0; axis < 3; ++axis)
            cells[axis] = cells_within(fraction[axis], window.low[axis], window.high[axis], periodic[axis]);
        const int32_t row_length = cells[2].end - cells[2].begin;
        const Column<double> first_cells = lane_numbers<double>() + double(cells[2].begin);
        const Vec3<Column<double>> first_offsets = (fraction[2] + first_cells) * basis[2];
        PackedImage plane = pack_image(atom, -sites[atom].home);
        for (int axis = 0; axis < 3; ++axis) plane += cells[axis].begin * steps[axis];

        for (int32_t a = cells[0].begin; a < cells[0].end; ++a, plane += steps[0]) {
            const Vec3<Column<double>> plane_origin = splat(fraction[0] + a) * basis[0];
            PackedImage row = plane;
            for (int32_t b = cells[1].begin; b < cells[1].end; ++b, row += steps[1], size += row_length) {
                const Vec3<Column<double>> row_origin = plane_origin + splat(fraction[1] + b) * basis[1];
                PackedImage image = row;
                const auto write = [&](int64_t at, const Vec3<Column<double>>& offsets) {
                    for (int axis = 0; axis < 3; ++axis)
                        store(cloud.points[axis] + at, convert<float>(row_origin[axis] + offsets[axis]));
                    for (int lane = 0; lane < kColumnLanes; ++lane, image += steps[2])
                        store(cloud.images + at + lane, image);
                };
                write(size, first_offsets);
                for (int32_t done = kColumnLanes; __builtin_expect(done < row_length, 0);
                     done += kColumnLanes)
                    write(size + done, (fraction[2] + (first_cells + double(done))) * basis[2]);
            }
        }
    }
    return int32_t(size);
}

}  // namespace
}  // namespace lazygraph::cpu
