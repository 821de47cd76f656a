// Memory that is recycled between batches. Touching fresh pages can cost more than the search.
#pragma once

#include <cstddef>
#include <new>
#include <utility>
#include <vector>

namespace lazygraph::cpu {

// Returns uninitialized memory, aligned at least as malloc's is, or throws std::bad_alloc.
void* acquire(size_t bytes);
void release(void* memory) noexcept;

template <class T> struct RecyclingAllocator {
    using value_type = T;

    RecyclingAllocator() = default;
    template <class U> RecyclingAllocator(const RecyclingAllocator<U>&) {}

    T* allocate(size_t count) { return static_cast<T*>(acquire(count * sizeof(T))); }
    void deallocate(T* memory, size_t) noexcept { release(memory); }

    template <class U> void construct(U* place) { new (place) U; }
    template <class U, class V> void construct(U* place, V&& value) { new (place) U(std::forward<V>(value)); }

    bool operator==(const RecyclingAllocator&) const { return true; }
    bool operator!=(const RecyclingAllocator&) const { return false; }
};

// A vector whose new elements stay uninitialized.
template <class T> using Buffer = std::vector<T, RecyclingAllocator<T>>;

// Makes room for `count` elements and returns it. The contents survive.
template <class T> T* room_for(Buffer<T>& buffer, size_t count) {
    if (buffer.size() < count) buffer.resize(count + count / 2);
    return buffer.data();
}

// Hands out runs of elements that never move, and frees them all at once.
template <class T> class Arena {
public:
    // Room to write in. The next call returns the same room, less what was kept of its start.
    T* reserve(size_t count) {
        if (count > room_) {
            room_ = 2 * count > next_size_ ? 2 * count : next_size_;
            next_ = blocks_.emplace_back(room_).data();
            if (next_size_ < kLargestBlock) next_size_ *= 2;
        }
        return next_;
    }

    void keep(size_t count) { next_ += count, room_ -= count; }

private:
    static constexpr size_t kLargestBlock = (size_t(16) << 20) / sizeof(T);

    std::vector<Buffer<T>> blocks_;
    T* next_ = nullptr;
    size_t room_ = 0;
    size_t next_size_ = 1 << 14;
};

}  // namespace lazygraph::cpu
