#include "cpu/images.hpp"

#include <algorithm>
#include <numeric>

namespace lazygraph::cpu {
namespace {

// Below either of these, testing every image is as fast as binning them. The first is tuned on MOFs.
constexpr int32_t kFewestBinnedImages = 512;
constexpr size_t kFewestBinnedCentres = 64;
// 28 bytes each. Only a radius of many cells around many atoms comes near.
constexpr double kMaxImages = 1 << 28;
// Room is made for about this many images at a time.
constexpr double kImagesPerLot = 1 << 13;

// The fractions that lie within reach of the centres.
using Window = Interval<Vec3d>;

Window window_around(const Problem& problem, const Layout& layout, const Buffer<int32_t>& centres,
                     double reach) {
    Window window{layout.low, layout.high};
    if (centres.size() < size_t(layout.num_atoms)) {
        window = {layout.high, layout.low};
        for (const int32_t centre : centres) {
            for (int axis = 0; axis < 3; ++axis) {
                window.low[axis] = lesser(window.low[axis], problem.sites[centre].fraction[axis]);
                window.high[axis] = greater(window.high[axis], problem.sites[centre].fraction[axis]);
            }
        }
    }
    for (int axis = 0; axis < 3; ++axis) {
        window.low[axis] -= layout.cells_within(reach, axis);
        window.high[axis] += layout.cells_within(reach, axis);
    }
    return window;
}

}  // namespace

void ImageCloud::Storage::make_room(size_t count) {
    if (images.size() >= count + kPadding) return;
    const size_t size = count + count / 2 + kPadding;
    images.resize(size);
    for (Buffer<float>* coordinates : {&x, &y, &z}) coordinates->resize(size);
}

Cloud ImageCloud::Storage::from(size_t first) {
    return {{{&x[first], &y[first], &z[first]}}, &images[first]};
}

void ImageCloud::gather(const Problem& problem, int32_t structure, const Buffer<int32_t>& centres,
                        double reach) {
    const Layout& layout = problem.layouts[structure];
    const Window window = window_around(problem, layout, centres, reach);
    double expected = layout.num_atoms, most_of_one_atom = 1;
    for (int axis = 0; axis < 3; ++axis) {
        if (!layout.frame.periodic[axis]) continue;
        const double cells = window.high[axis] - window.low[axis];
        expected *= greater(1.0, cells);
        most_of_one_atom *= cells + 1.001;  // the excess covers rounding
    }
    if (expected > kMaxImages) throw Refusal{Fault::too_many_neighbors, structure};
    cloud_.make_room(size_t(expected));

    const int32_t atom_end = layout.first_atom + layout.num_atoms;
    const int32_t atoms_per_lot = int32_t(kImagesPerLot / most_of_one_atom) + 1;
    size_ = 0;
    for (Range lot{0, layout.first_atom}; lot.end < atom_end;) {
        lot = {lot.end, lot.end + lesser(atoms_per_lot, atom_end - lot.end)};
        const double needed = size_ + (lot.end - lot.begin) * most_of_one_atom;
        if (needed > 4 * kMaxImages) throw Refusal{Fault::too_many_neighbors, structure};
        cloud_.make_room(size_t(needed));
        size_ +=
            problem.kernels.list_images(layout.frame, window, problem.sites.data(), lot, cloud_.from(size_));
    }
    binned_ = size_ >= kFewestBinnedImages && centres.size() >= kFewestBinnedCentres;
    if (binned_) sort_into_bins(reach);
    arrays_ = cloud_.from(0);
    // Leftovers there could be denormal numbers, which are slow.
    for (int axis = 0; axis < 3; ++axis) std::fill_n(arrays_.points[axis] + size_, kPadding, 0.0f);
    if (!problem.rule.pair_cutoffs) return;
    std::transform(arrays_.images, arrays_.images + size_, room_for(places_, size_),
                   [numbers = problem.batch.numbers](Image image) {
                       return uint8_t(place_in_table(numbers[image.atom]));
                   });
}

// The hash is linear, so bins that follow each other along z share one range. Bins that share a bucket
// only add candidates. The margin in the width keeps bin numbers below 2^21.
uint32_t ImageCloud::bucket_of(float x, float y, float z) const {
    const auto bin = [&](float coordinate) { return uint32_t(round_down(coordinate * bins_per_length_)); };
    return (bin(x) * stride_x_ + bin(y) * stride_y_ + bin(z)) & mask_;
}

void ImageCloud::sort_into_bins(double width) {
    uint32_t table_size = 1024;
    while (table_size < uint32_t(size_)) table_size *= 2;
    mask_ = table_size - 1;
    // The inverse powers of the plastic number spread any grid evenly. They keep the rows around one bin
    // over 5% of the table apart, so no image is seen twice.
    stride_x_ = uint32_t(table_size * 0.7548776662466927) | 1;
    stride_y_ = uint32_t(table_size * 0.5698402909980532) | 1;
    bins_per_length_ = float(1 / width);

    // A stable counting sort. The counts start two places on, so that placing the images leaves the ptr.
    bucket_ptr_.assign(table_size + 2, 0);
    uint32_t* buckets = room_for(buckets_, size_);
    for (int32_t at = 0; at < size_; ++at) {
        buckets[at] = bucket_of(cloud_.x[at], cloud_.y[at], cloud_.z[at]);
        ++bucket_ptr_[buckets[at] + 2];
    }
    std::partial_sum(bucket_ptr_.begin(), bucket_ptr_.end(), bucket_ptr_.begin());
    sorted_.make_room(size_);
    for (int32_t at = 0; at < size_; ++at) {
        const int32_t slot = bucket_ptr_[buckets[at] + 1]++;
        sorted_.x[slot] = cloud_.x[at], sorted_.y[slot] = cloud_.y[at], sorted_.z[slot] = cloud_.z[at];
        sorted_.images[slot] = cloud_.images[at];
    }
    std::swap(cloud_, sorted_);
}

int ImageCloud::ranges_near(Vec3f centre, Range* ranges) const {
    if (!binned_) {
        ranges[0] = {0, size_};
        return 1;
    }
    const uint32_t corner = bucket_of(centre[0], centre[1], centre[2]) - stride_x_ - stride_y_ - 1;
    int count = 0;
    for (uint32_t row_x = 0; row_x < 3; ++row_x) {
        for (uint32_t row_y = 0; row_y < 3; ++row_y) {
            const uint32_t begin = (corner + row_x * stride_x_ + row_y * stride_y_) & mask_, end = begin + 3;
            ranges[count++] = {bucket_ptr_[begin], bucket_ptr_[lesser(end, mask_ + 1)]};
            if (end > mask_ + 1) ranges[count++] = {0, bucket_ptr_[end & mask_]};
        }
    }
    return count;
}

}  // namespace lazygraph::cpu
