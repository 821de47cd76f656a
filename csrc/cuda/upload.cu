// A batch crosses the bus in one piece, and one kernel deals it out to tensors that each own their memory.
// Views of one buffer would share a version counter, and torch.save refuses them.
#include <string.h>

#include "cuda/engine.hpp"
#include "cuda/launch.cuh"

namespace lazygraph::cuda {
namespace {

constexpr int kCopiesPerLaunch = 32;
constexpr size_t kMostBlocksPerCopy = 256;

struct alignas(16) Word {
    char bytes[16];
};

struct Copies {
    Copy copies[kCopiesPerLaunch];
};

template <class Source, class Target> __device__ size_t copy_as(const Copy& copy) {
    const size_t count = copy.bytes / sizeof(Source), threads = size_t(gridDim.x) * kBlockSize;
    for (size_t at = thread_number(); at < count; at += threads)
        reinterpret_cast<Target*>(copy.target)[at] = Target(reinterpret_cast<const Source*>(copy.source)[at]);
    return count * sizeof(Source);
}

__global__ void copy_all(Copies all) {
    const Copy copy = all.copies[blockIdx.y];
    const bool is_aligned = reinterpret_cast<uintptr_t>(copy.source) % sizeof(Word) == 0;
    const size_t copied = copy.narrows ? copy_as<double, float>(copy)
                          : is_aligned ? copy_as<Word, Word>(copy)
                                       : copy_as<char, char>(copy);
    const size_t tail = copied + thread_number();
    if (tail < copy.bytes) copy.target[tail] = copy.source[tail];
}

}  // namespace

void upload(const std::vector<Piece>& pieces, char* pinned, char* target, size_t bytes, const Queue& queue) {
    for (const Piece& piece : pieces)
        if (piece.bytes > 0) memcpy(pinned + piece.offset, piece.source, piece.bytes);
    check(cudaMemcpyAsync(target, pinned, bytes, cudaMemcpyHostToDevice, enter(queue.device, queue.stream)));
}

void copy_on_device(const std::vector<Copy>& copies, const Queue& queue) {
    for (size_t begin = 0; begin < copies.size(); begin += kCopiesPerLaunch) {
        const size_t count = lesser(copies.size() - begin, size_t(kCopiesPerLaunch));
        Copies some{};
        size_t most_bytes = 0;
        for (size_t at = 0; at < count; ++at) {
            some.copies[at] = copies[begin + at];
            most_bytes = greater(most_bytes, some.copies[at].bytes);
        }
        const size_t blocks = lesser(most_bytes / sizeof(Word) / kBlockSize + 1, kMostBlocksPerCopy);
        launch_blocks(copy_all, dim3(unsigned(blocks), unsigned(count)), enter(queue.device, queue.stream),
                      some);
    }
}

}  // namespace lazygraph::cuda
