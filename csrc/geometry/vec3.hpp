// Three-vectors for host and device.
#pragma once

#include "geometry/portable.hpp"

namespace lazygraph {

template <class T> LG_INLINE T lesser(T a, T b) { return b < a ? b : a; }
template <class T> LG_INLINE T greater(T a, T b) { return a < b ? b : a; }

template <class T> struct Vec3 {
    T values[3];

    LG_INLINE T& operator[](int axis) { return values[axis]; }
    LG_INLINE const T& operator[](int axis) const { return values[axis]; }

    template <class U> LG_INLINE Vec3<U> as() const { return {{U(values[0]), U(values[1]), U(values[2])}}; }
};

using Vec3d = Vec3<double>;
using Vec3f = Vec3<float>;
using Shift = Vec3<int32_t>;

template <class T> LG_INLINE Vec3<T> operator+(Vec3<T> a, Vec3<T> b) {
    return {{a[0] + b[0], a[1] + b[1], a[2] + b[2]}};
}
template <class T> LG_INLINE Vec3<T> operator-(Vec3<T> a, Vec3<T> b) {
    return {{a[0] - b[0], a[1] - b[1], a[2] - b[2]}};
}
template <class T> LG_INLINE Vec3<T> operator-(Vec3<T> a) { return {{-a[0], -a[1], -a[2]}}; }
template <class T> LG_INLINE Vec3<T> operator*(T scale, Vec3<T> a) {
    return {{scale * a[0], scale * a[1], scale * a[2]}};
}
template <class T> LG_INLINE bool operator==(Vec3<T> a, Vec3<T> b) {
    return (a[0] == b[0]) & (a[1] == b[1]) & (a[2] == b[2]);
}

template <class T> LG_INLINE T dot(Vec3<T> a, Vec3<T> b) { return (a[0] * b[0] + a[1] * b[1]) + a[2] * b[2]; }
LG_INLINE double norm(Vec3d a) { return sqrt(dot(a, a)); }
LG_INLINE Vec3d unit(Vec3d a) { return (1 / norm(a)) * a; }
LG_INLINE Vec3d magnitudes(Vec3d a) { return {{fabs(a[0]), fabs(a[1]), fabs(a[2])}}; }
LG_INLINE double largest(Vec3d a) { return greater(a[0], greater(a[1], a[2])); }
LG_INLINE Vec3d cross(Vec3d a, Vec3d b) {
    return {{a[1] * b[2] - a[2] * b[1], a[2] * b[0] - a[0] * b[2], a[0] * b[1] - a[1] * b[0]}};
}

// Three row vectors.
template <class T> using Rows = Vec3<Vec3<T>>;

// The row vector `weights` times the matrix `rows`.
template <class T> LG_INLINE Vec3<T> combine(Vec3<T> weights, const Rows<T>& rows) {
    return (weights[0] * rows[0] + weights[1] * rows[1]) + weights[2] * rows[2];
}

}  // namespace lazygraph
