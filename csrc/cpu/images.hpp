// The periodic images around some centres, as plain points in float32. From here on nothing is periodic.
#pragma once

#include "cpu/problem.hpp"

namespace lazygraph::cpu {

class ImageCloud {
public:
    // The 27 bins around a point are nine runs of three, each of which may wrap around the table.
    static constexpr int kMaxRanges = 18;

    // Gathers every image that may lie within `reach` of one of the centres.
    void gather(const Problem& problem, int32_t structure, const Buffer<int32_t>& centres, double reach);

    // Writes disjoint ranges that hold all images within reach of `centre`, and returns how many.
    int ranges_near(Vec3f centre, Range* ranges) const;

    const Cloud& arrays() const { return arrays_; }
    // Of each image's element in the table of pair cutoffs, if the rule has one.
    const uint8_t* places() const { return places_.data(); }

private:
    struct Storage {
        Buffer<float> x, y, z;
        Buffer<Image> images;

        void make_room(size_t count);
        Cloud from(size_t first);
    };

    void sort_into_bins(double width);
    uint32_t bucket_of(float x, float y, float z) const;

    Storage cloud_, sorted_;
    Cloud arrays_{};
    Buffer<uint8_t> places_;
    int32_t size_ = 0;

    // The cell list: bins as wide as the reach, hashed into a table that follows the number of images.
    bool binned_ = false;
    float bins_per_length_ = 0;
    uint32_t stride_x_ = 0, stride_y_ = 0, mask_ = 0;
    Buffer<int32_t> bucket_ptr_;
    Buffer<uint32_t> buckets_;
};

inline Vec3f local_position(const Layout& layout, const Site& site) {
    return combine(site.fraction, layout.frame.basis).as<float>();
}

}  // namespace lazygraph::cpu
