#include "cpu/memory.hpp"

#include <pthread.h>
#include <sys/mman.h>

#include <cstdint>
#include <cstdlib>
#include <mutex>

namespace lazygraph::cpu {
namespace {

constexpr size_t kCacheLine = 64;

#ifdef __SANITIZE_ADDRESS__
constexpr size_t kSmallestRecycled = SIZE_MAX;  // recycling would hide overruns from the sanitizer
#else
constexpr size_t kSmallestRecycled = 32 << 10;  // malloc recycles smaller blocks well enough
#endif
constexpr size_t kSmallestWithHugePages = 4 << 20;
// Idle blocks are bounded in size and in age, so that one huge batch is not remembered for long.
constexpr size_t kMaxIdleBytes = size_t(512) << 20;
constexpr uint64_t kMaxIdleRequests = 1024;  // 25 to 50 batches

// Sits in the cache line before the memory that a caller sees.
struct Block {
    size_t mapped_bytes;  // zero for a block from malloc
    uint64_t idle_since;
    Block* older;
};

class MemoryPool {
public:
    MemoryPool() {
        pthread_atfork([] { instance().mutex_.lock(); }, unlock_after_fork, unlock_after_fork);
    }

    // Never destroyed: tensors may outlive static objects.
    static MemoryPool& instance() {
        static MemoryPool* pool = new MemoryPool;
        return *pool;
    }

    // Takes the smallest idle block that fits without wasting over half of itself.
    Block* take(size_t bytes) {
        const std::lock_guard lock(mutex_);
        ++requests_;
        Block** best = nullptr;
        for (Block** link = &newest_; *link; link = &(*link)->older) {
            const size_t size = (*link)->mapped_bytes;
            if (size >= bytes && size / 2 <= bytes && (!best || size < (*best)->mapped_bytes)) best = link;
        }
        return best ? std::exchange(*best, (*best)->older) : nullptr;
    }

    void put(Block* block) {
        const std::lock_guard lock(mutex_);
        block->idle_since = requests_;
        block->older = std::exchange(newest_, block);
        trim();
    }

private:
    static void unlock_after_fork() { instance().mutex_.unlock(); }

    void trim() {
        size_t room = kMaxIdleBytes;
        for (Block** link = &newest_; Block* block = *link;) {
            if (block->mapped_bytes <= room && requests_ - block->idle_since <= kMaxIdleRequests) {
                room -= block->mapped_bytes;
                link = &block->older;
            } else {
                *link = block->older;
                munmap(block, block->mapped_bytes);
            }
        }
    }

    std::mutex mutex_;
    Block* newest_ = nullptr;
    uint64_t requests_ = 0;
};

// Made while the module loads, so that no fork can catch another thread making it.
MemoryPool& pool = MemoryPool::instance();

Block* map_block(size_t bytes) {
    bytes += bytes / 4;  // the next batch may be larger, and pages cost nothing until they are touched
    void* memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED) throw std::bad_alloc();
#ifdef MADV_HUGEPAGE
    if (bytes >= kSmallestWithHugePages) madvise(memory, bytes, MADV_HUGEPAGE);
#endif
    return new (memory) Block{bytes, 0, nullptr};
}

// Not aligned to a cache line: posix_memalign passes by malloc's caches, and takes several times as long.
Block* small_block(size_t bytes) {
    void* memory = std::malloc(bytes);
    if (!memory) throw std::bad_alloc();
    return new (memory) Block{0, 0, nullptr};
}

}  // namespace

void* acquire(size_t bytes) {
    if (bytes > PTRDIFF_MAX) throw std::bad_alloc();
    bytes += kCacheLine;
    Block* block = bytes < kSmallestRecycled ? small_block(bytes) : pool.take(bytes);
    return reinterpret_cast<char*>(block ? block : map_block(bytes)) + kCacheLine;
}

void release(void* memory) noexcept {
    Block* block = reinterpret_cast<Block*>(static_cast<char*>(memory) - kCacheLine);
    block->mapped_bytes ? pool.put(block) : std::free(block);
}

}  // namespace lazygraph::cpu
