// Arrays that are allocated without the GIL, and handed to torch through DLPack.
#pragma once

#include <nanobind/ndarray.h>

#include <memory>

#include "binding.hpp"
#include "cpu/memory.hpp"

namespace lazygraph::cpu {

// Each has its own memory, so keeping one tensor of a batch does not keep the others. That memory also holds
// its description: nanobind's arrays take three more allocations each, which a small graph would notice.
class Tensor {
public:
    template <class T> static Tensor of(std::initializer_list<size_t> shape) {
        size_t bytes = sizeof(T);
        for (const size_t size : shape)
            if (__builtin_mul_overflow(bytes, size, &bytes) || bytes > PTRDIFF_MAX) throw std::bad_alloc();
        return Tensor(bytes, nb::dtype<T>(), shape);
    }

    template <class T> T* data() const { return static_cast<T*>(header_->array.data); }

    // The torch tensor takes over the memory.
    nb::object to_torch() {
        const nb::object capsule = nb::steal(PyCapsule_New(header_.get(), kUnclaimed, [](PyObject* self) {
            if (PyCapsule_IsValid(self, kUnclaimed)) release(PyCapsule_GetPointer(self, kUnclaimed));
        }));
        if (!capsule.is_valid()) throw nb::python_error();
        header_.release();
        return from_dlpack_(capsule);
    }

    // Called as the module loads. `torch.from_dlpack` takes half as long again to reach this function.
    static void find_torch() {
        from_dlpack_ = nb::object(nb::module_::import_("torch._C").attr("_from_dlpack")).release();
    }

private:
    static constexpr const char* kUnclaimed = "dltensor";  // torch renames a capsule when it takes the memory
    static constexpr int kMaxRank = 3;

    // Starts as DLPack's DLManagedTensor.
    struct Header {
        nb::dlpack::dltensor array;
        void* context;
        void (*deleter)(void*);
        int64_t shape[kMaxRank], strides[kMaxRank];
    };
    static constexpr size_t kHeaderBytes = 128;  // whole cache lines, which keeps the data aligned
    static_assert(sizeof(Header) <= kHeaderBytes);

    Tensor(size_t bytes, nb::dlpack::dtype dtype, std::initializer_list<size_t> shape)
        : header_(new (acquire(kHeaderBytes + bytes)) Header{}, release) {
        Header& header = *header_;
        header.deleter = release;
        header.array.data = reinterpret_cast<char*>(&header) + kHeaderBytes;
        header.array.device = {nb::device::cpu::value, 0};
        header.array.ndim = int32_t(shape.size());
        header.array.dtype = dtype;
        header.array.shape = header.shape;
        header.array.strides = header.strides;
        for (int64_t axis = header.array.ndim, stride = 1; axis--; stride *= header.shape[axis])
            header.shape[axis] = int64_t(shape.begin()[axis]), header.strides[axis] = stride;
    }

    static inline nb::handle from_dlpack_;
    std::unique_ptr<Header, void (*)(void*)> header_;
};

}  // namespace lazygraph::cpu
