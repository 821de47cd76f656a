// A batch crosses the bus in one piece, and one kernel splits it into tensors that each own their memory.
// Views of one buffer would share a version counter, and torch.save refuses them.
#include "cuda/kernels/warp.cuh"

namespace lazygraph::cuda {

struct alignas(16) Word {
    char bytes[16];
};

template <class Source, class Target> __device__ size_t copy_as(const Copy& copy) {
    const size_t count = copy.bytes / sizeof(Source);
    for (size_t at = thread_number(); at < count; at += thread_count())
        reinterpret_cast<Target*>(copy.target)[at] = Target(reinterpret_cast<const Source*>(copy.source)[at]);
    return count * sizeof(Source);
}

extern "C" __global__ void copy_tensors(Copies all) {
    const Copy copy = all.copies[blockIdx.y];
    const bool is_aligned = reinterpret_cast<uintptr_t>(copy.source) % sizeof(Word) == 0;
    const size_t copied = copy.narrows ? copy_as<double, float>(copy)
                          : is_aligned ? copy_as<Word, Word>(copy)
                                       : copy_as<char, char>(copy);
    const size_t tail = copied + thread_number();
    if (tail < copy.bytes) copy.target[tail] = copy.source[tail];
}

}  // namespace lazygraph::cuda
