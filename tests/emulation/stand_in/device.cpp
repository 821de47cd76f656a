// Gives a CPU build of torch the devices cuda:0 and cuda:1, whose memory is the host's.
//
// An operator on them first makes CUDA's checks of devices. It then runs the CPU's kernel on views of its
// tensors, and tells an observer what it moved and whether a real GPU would have made the host wait.
#include <ATen/EmptyTensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/library.h>

#include <atomic>
#include <map>
#include <mutex>
#include <set>

#define EXPORT extern "C" __attribute__((visibility("default")))

using at::Tensor;
using c10::DataPtr;
using c10::Device;
using c10::DeviceIndex;
using c10::DispatchKey;
using c10::DispatchKeySet;
using c10::IValue;
using c10::Stream;

namespace {

constexpr DeviceIndex kDevices = 2;
constexpr size_t kAlignment = 512;  // that of torch's CUDA allocator
// While arithmetic is skipped, an operator computes nothing if it has a float tensor larger than this.
constexpr int64_t kMostComputedElements = 20'000;

thread_local DeviceIndex current_index = 0;
thread_local c10::StreamId current_streams[kDevices];

std::atomic<void (*)(const char* name, int64_t bytes, bool waits)> observer;
std::atomic<bool> skips_arithmetic, forbids_waits;

Device resolved(Device device) {
    TORCH_CHECK(device.index() < kDevices, "CUDA error: invalid device ordinal");
    return {c10::kCUDA, device.has_index() ? device.index() : current_index};
}

// Memory

struct Usage {
    std::atomic<int64_t> bytes, peak, limit = INT64_MAX;
} usages[kDevices];

// Returns `memory` as a device's, counted against it for as long as it lives.
DataPtr charge(Device device, void* memory, int64_t bytes, std::shared_ptr<void> owner) {
    struct Charge {
        Usage& usage;
        int64_t bytes;
        std::shared_ptr<void> owner;
    };
    Usage& usage = usages[device.index()];
    TORCH_CHECK_WITH(OutOfMemoryError, bytes <= usage.limit - usage.bytes, "CUDA out of memory.");
    usage.peak = std::max<int64_t>(usage.peak, usage.bytes += bytes);
    const auto release = [](void* context) {
        const std::unique_ptr<Charge> ended(static_cast<Charge*>(context));
        ended->usage.bytes -= ended->bytes;
    };
    return {memory, new Charge{usage, bytes, std::move(owner)}, release, device};
}

struct HostCopies : c10::Allocator {
    void copy_data(void* target, const void* source, size_t bytes) const override {
        default_copy_data(target, source, bytes);
    }
};

struct DeviceAllocator : HostCopies {
    DataPtr allocate(size_t bytes) override {
        const size_t rounded = (bytes + kAlignment - 1) / kAlignment * kAlignment;
        const std::shared_ptr<void> memory(bytes ? aligned_alloc(kAlignment, rounded) : nullptr, free);
        DataPtr charged = charge({c10::kCUDA, current_index}, memory.get(), int64_t(bytes), memory);
        // Whatever is read before it is written is NaN or -1.
        if (memory && !skips_arithmetic) memset(memory.get(), 0xff, bytes);
        return charged;
    }
} device_allocator;

std::mutex pinned_mutex;
std::set<const void*> pinned_blocks;

struct PinnedAllocator : HostCopies {
    DataPtr allocate(size_t bytes) override {
        const auto release = [](void* memory) {
            const std::lock_guard lock(pinned_mutex);
            pinned_blocks.erase(memory);
            free(memory);
        };
        void* memory = malloc(std::max<size_t>(bytes, 1));
        const std::lock_guard lock(pinned_mutex);
        pinned_blocks.insert(memory);
        return {memory, memory, release, Device(c10::kCPU)};
    }
} pinned_allocator;

// Devices and streams. All work is done when its call returns, so nothing has to be waited for.

struct Guard final : c10::impl::DeviceGuardImplInterface {
    c10::DeviceType type() const override { return c10::kCUDA; }
    DeviceIndex deviceCount() const noexcept override { return kDevices; }

    Device getDevice() const override { return {c10::kCUDA, current_index}; }
    void setDevice(Device device) const override { current_index = resolved(device).index(); }
    void uncheckedSetDevice(Device device) const noexcept override {
        if (device.has_index()) current_index = device.index();
    }
    Device exchangeDevice(Device device) const override {
        return {c10::kCUDA, std::exchange(current_index, resolved(device).index())};
    }

    Stream getStream(Device device) const override {
        return Stream(Stream::UNSAFE, resolved(device), current_streams[resolved(device).index()]);
    }
    Stream getDefaultStream(Device device) const override {
        return Stream(Stream::DEFAULT, resolved(device));
    }
    Stream getNewStream(Device device, int) const override {
        static std::atomic<c10::StreamId> last_id;
        return Stream(Stream::UNSAFE, resolved(device), ++last_id);
    }
    Stream getStreamFromGlobalPool(Device device, bool) const override { return getNewStream(device, 0); }
    Stream exchangeStream(Stream stream) const override {
        const c10::StreamId before = std::exchange(current_streams[stream.device_index()], stream.id());
        return Stream(Stream::UNSAFE, stream.device(), before);
    }

    void record(void**, const Stream&, DeviceIndex, c10::EventFlag) const override {}
    void block(void*, const Stream&) const override {}
    bool queryEvent(void*) const override { return true; }
    bool queryStream(const Stream&) const override { return true; }
    void synchronizeEvent(void*) const override {}
    void synchronizeStream(const Stream&) const override {}
    void synchronizeDevice(DeviceIndex) const override {}
};

// Tensors

Tensor with_storage(const Tensor& like, DataPtr memory, c10::Allocator* allocator) {
    const DispatchKeySet keys(memory.device().is_cpu() ? DispatchKey::CPU : DispatchKey::CUDA);
    c10::Storage storage({}, like.storage().nbytes(), std::move(memory), allocator, /*resizable=*/true);
    Tensor tensor = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), keys, like.dtype());
    tensor.unsafeGetTensorImpl()->set_sizes_and_strides(like.sizes(), like.strides(), like.storage_offset());
    tensor._set_conj(like.is_conj());
    tensor._set_neg(like.is_neg());
    return tensor;
}

Tensor host_view(const Tensor& tensor) {
    const auto release = [](void* storage) { delete static_cast<c10::Storage*>(storage); };
    DataPtr shared(tensor.storage().mutable_data(), new c10::Storage(tensor.storage()), release, c10::kCPU);
    return with_storage(tensor, std::move(shared), c10::GetCPUAllocator());
}

DataPtr adopt(const c10::Storage& storage, Device device) {
    return charge(device, storage.mutable_data(), int64_t(storage.nbytes()),
                  std::make_shared<c10::Storage>(storage));
}

// Puts a result of the CPU's kernel on the device. Of a result that was not computed, only the shape exists.
Tensor to_device(const Tensor& result, Device device) {
    if (!result.is_meta()) return with_storage(result, adopt(result.storage(), device), &device_allocator);
    const c10::DeviceGuard guard(device);
    return at::detail::empty_strided_generic(result.sizes(), result.strides(), &device_allocator,
                                             DispatchKeySet(DispatchKey::CUDA), result.scalar_type());
}

// A kernel may have resized the view of an `out` argument.
void follow_resize(const Tensor& tensor, const Tensor& view) {
    if (view.storage().data() != tensor.storage().data()) {
        tensor.storage().set_data_ptr_noswap(adopt(view.storage(), tensor.device()));
        tensor.storage().set_nbytes(view.storage().nbytes());
    }
    if (view.sizes() != tensor.sizes() || view.strides() != tensor.strides())
        tensor.unsafeGetTensorImpl()->set_sizes_and_strides(view.sizes(), view.strides(),
                                                            view.storage_offset());
}

// A broadcast axis is read once.
int64_t stored_bytes(const Tensor& tensor) {
    int64_t bytes = tensor.numel() ? tensor.element_size() : 0;
    for (int64_t axis = 0; axis < tensor.dim(); ++axis)
        if (tensor.stride(axis) != 0) bytes *= tensor.size(axis);
    return bytes;
}

// Returns the value with `change` applied to each tensor in it.
IValue map_tensors(const IValue& value, const std::function<Tensor(const Tensor&)>& change) {
    if (value.isTensor() && value.toTensor().defined()) return change(value.toTensor());
    if (!value.isTensorList() && !value.isOptionalTensorList()) return value;
    const auto items = value.toList().copy();
    for (size_t at = 0; at < items.size(); ++at) items.set(at, map_tensors(items.get(at), change));
    return items;
}

// Operators

// On a GPU, these tell the host a value or the size of their result.
const std::set<std::string> kWaitingOperators = {"aten::_local_scalar_dense",
                                                 "aten::equal",
                                                 "aten::nonzero",
                                                 "aten::masked_select",
                                                 "aten::bincount",
                                                 "aten::_unique",
                                                 "aten::_unique2",
                                                 "aten::unique_dim",
                                                 "aten::unique_consecutive"};

// One call of an operator, whose arguments are at the top of the stack.
class Call {
public:
    Call(const c10::OperatorHandle& op, c10::Stack& stack)
        : op_(op),
          name_(op.schema().name()),
          stack_(stack),
          first_(stack.size() - op.schema().arguments().size()) {
        for (size_t at = first_; at < stack_.size(); ++at) {
            if (stack_[at].isDevice()) device_ = resolved(stack_[at].toDevice());
            map_tensors(stack_[at], [&](const Tensor& tensor) {
                inputs_.push_back({tensor, op.schema().arguments()[at - first_]});
                return tensor;
            });
        }
        for (const Input& input : inputs_)
            if (input.tensor.is_cuda() && device_.is_cpu()) device_ = input.tensor.device();
    }

    void check_devices(bool takes_host_scalars) const {
        if (name_ == "aten::copy_") return;
        for (const auto& [tensor, parameter] : inputs_) {
            const bool is_scalar = takes_host_scalars && tensor.dim() == 0 && !is_written(parameter);
            const bool may_be_on_host = is_scalar || is_index(parameter);
            TORCH_CHECK(tensor.device() == device_ || (tensor.is_cpu() && may_be_on_host),
                        "Expected all tensors to be on the same device, but ", name_, " was given ", device_,
                        " and ", tensor.device());
        }
    }

    void run() {
        const bool waits = would_wait();
        TORCH_CHECK(!(waits && forbids_waits), "called a synchronizing CUDA operation: ", name_);
        const bool is_skipped = skips_arithmetic && !waits && !crosses_the_bus() && has_large_floats();
        int64_t bytes = 0;
        for (const auto& [tensor, parameter] : inputs_) {
            const bool is_updated = is_written(parameter) && !parameter.is_out() && !overwrites();
            if (tensor.is_cuda()) bytes += (is_updated ? 2 : 1) * stored_bytes(tensor);
        }

        std::map<const c10::TensorImpl*, std::pair<Tensor, Tensor>> views;  // to each, its tensor and itself
        for (size_t at = first_; at < stack_.size(); ++at) {
            if (stack_[at].isDevice()) stack_[at] = Device(is_skipped ? c10::kMeta : c10::kCPU);
            stack_[at] = map_tensors(stack_[at], [&](const Tensor& tensor) {
                if (!tensor.is_cuda()) return tensor;
                Tensor view = is_skipped ? at::detail::empty_strided_meta(tensor.sizes(), tensor.strides(),
                                                                          tensor.scalar_type())
                                         : host_view(tensor);
                views[view.unsafeGetTensorImpl()] = {tensor, view};
                return view;
            });
        }
        if (is_skipped && op_.schema().returns().empty())
            stack_.resize(first_);
        else
            op_.redispatchBoxed(DispatchKeySet(is_skipped ? DispatchKey::Meta : DispatchKey::CPU), &stack_);

        for (size_t at = first_; at < stack_.size(); ++at)
            stack_[at] = map_tensors(stack_[at], [&](const Tensor& result) {
                if (const auto given = views.find(result.unsafeGetTensorImpl()); given != views.end()) {
                    if (!is_skipped) follow_resize(given->second.first, result);
                    return given->second.first;
                }
                if (name_ == "aten::copy_") return result;  // a tensor of the host
                bytes += stored_bytes(result);
                return to_device(result, device_);
            });
        if (const auto observe = observer.load()) observe(name_.c_str(), bytes, waits);
    }

private:
    struct Input {
        Tensor tensor;
        const c10::Argument& parameter;
    };

    static bool is_written(const c10::Argument& parameter) {
        return parameter.alias_info() && parameter.alias_info()->isWrite();
    }

    bool is_index(const c10::Argument& parameter) const {
        return parameter.name() == "indices" && (name_ == "aten::index" || name_ == "aten::_index_put_impl_");
    }

    bool overwrites() const {
        return name_ == "aten::copy_" || name_ == "aten::fill_" || name_ == "aten::zero_";
    }

    bool crosses_the_bus() const {
        return name_ == "aten::copy_" && inputs_[0].tensor.is_cpu() != inputs_[1].tensor.is_cpu();
    }

    bool has_large_floats() const {
        return std::ranges::any_of(inputs_, [](const Input& input) {
            return input.tensor.is_floating_point() && input.tensor.numel() > kMostComputedElements;
        });
    }

    bool would_wait() const {
        if (crosses_the_bus()) {
            const Tensor& target = inputs_[0].tensor;
            const bool is_non_blocking = stack_[first_ + 2].toBool();
            return target.numel() > 0 && (!is_non_blocking || (target.is_cpu() && !target.is_pinned()));
        }
        if (name_ == "aten::repeat_interleave") return stack_[first_ + 1].isNone();  // its output_size
        // Indices on the host are uploaded, and a mask is turned into indices.
        return kWaitingOperators.contains(name_) || std::ranges::any_of(inputs_, [&](const Input& input) {
                   return is_index(input.parameter) &&
                          (input.tensor.is_cpu() || input.tensor.scalar_type() == c10::kBool);
               });
    }

    const c10::OperatorHandle& op_;
    const std::string& name_;
    c10::Stack& stack_;
    const size_t first_;
    std::vector<Input> inputs_;
    Device device_ = c10::kCPU;
};

template <bool kTakesHostScalars> void compute(const c10::OperatorHandle& op, c10::Stack* stack) {
    Call call(op, *stack);
    call.check_devices(kTakesHostScalars);
    call.run();
}

// For views and the like, whose CPU kernel touches no data.
void change_metadata(const c10::OperatorHandle& op, c10::Stack* stack) {
    op.redispatchBoxed(DispatchKeySet(DispatchKey::CPU), stack);
}

Tensor empty(c10::IntArrayRef sizes, std::optional<c10::ScalarType> dtype, std::optional<c10::Layout>,
             std::optional<Device> device, std::optional<bool>, std::optional<c10::MemoryFormat> format) {
    const c10::DeviceGuard guard(resolved(device.value_or(c10::kCUDA)));
    return at::detail::empty_generic(sizes, &device_allocator, DispatchKeySet(DispatchKey::CUDA),
                                     c10::dtype_or_default(dtype), format);
}

Tensor empty_strided(c10::IntArrayRef sizes, c10::IntArrayRef strides, std::optional<c10::ScalarType> dtype,
                     std::optional<c10::Layout>, std::optional<Device> device, std::optional<bool>) {
    const c10::DeviceGuard guard(resolved(device.value_or(c10::kCUDA)));
    return at::detail::empty_strided_generic(sizes, strides, &device_allocator,
                                             DispatchKeySet(DispatchKey::CUDA), c10::dtype_or_default(dtype));
}

// Growing a storage allocates, which must be on the tensor's device.
void resize(const c10::OperatorHandle& op, c10::Stack* stack) {
    const c10::DeviceGuard guard(
        (*stack)[stack->size() - op.schema().arguments().size()].toTensor().device());
    change_metadata(op, stack);
}

void record_stream(Tensor&, Stream) {}

torch::Library& kernels() {
    static auto* library = new torch::Library(torch::Library::IMPL, "aten", DispatchKey::CUDA, __FILE__, 0);
    return *library;
}

}  // namespace

C10_REGISTER_GUARD_IMPL(CUDA, Guard);

namespace at {

struct CUDAHooks : CUDAHooksInterface {
    explicit CUDAHooks(CUDAHooksArgs) {}
    void init() const override {}
    bool isBuilt() const override { return true; }
    bool isAvailable() const override { return true; }
    bool hasCUDA() const override { return true; }
    std::string showConfig() const override { return "  - lazygraph's stand-in for CUDA\n"; }

    int getNumGPUs() const override { return kDevices; }
    DeviceIndex deviceCount() const override { return kDevices; }
    DeviceIndex current_device() const override { return current_index; }
    DeviceIndex getCurrentDevice() const override { return current_index; }
    bool hasPrimaryContext(DeviceIndex) const override { return true; }

    Allocator* getCUDADeviceAllocator() const override { return &device_allocator; }
    Allocator* getPinnedMemoryAllocator() const override { return &pinned_allocator; }
    bool isPinnedPtr(const void* memory) const override {
        const std::lock_guard lock(pinned_mutex);
        return pinned_blocks.contains(memory);
    }
};

REGISTER_CUDA_HOOKS(CUDAHooks)

}  // namespace at

// The rest is for the Python files beside this one.

// `kind` is one of those that operators.py gives.
EXPORT void add_operator(const char* name, const char* kind) {
    using torch::CppFunction;
    const std::string_view given(kind);
    if (given == "empty")
        kernels().impl(name, empty);
    else if (given == "empty_strided")
        kernels().impl(name, empty_strided);
    else if (given == "record_stream")
        kernels().impl(name, record_stream);
    else if (given == "resize_")
        kernels().impl(name, CppFunction::makeFromBoxedFunction<resize>());
    else if (given == "metadata")
        kernels().impl(name, CppFunction::makeFromBoxedFunction<change_metadata>());
    else if (given == "host_scalars")
        kernels().impl(name, CppFunction::makeFromBoxedFunction<compute<true>>());
    else
        kernels().impl(name, CppFunction::makeFromBoxedFunction<compute<false>>());
}

EXPORT void add_allocator() { c10::SetAllocator(c10::kCUDA, &device_allocator); }

EXPORT void set_observer(void (*observe)(const char*, int64_t, bool)) { observer = observe; }
EXPORT void skip_arithmetic(bool skips) { skips_arithmetic = skips; }
EXPORT void forbid_waits(bool forbids) { forbids_waits = forbids; }

EXPORT int64_t get_device() { return current_index; }
EXPORT void set_device(int index) { current_index = DeviceIndex(index); }
EXPORT int64_t get_stream(int index) { return current_streams[index]; }
EXPORT void set_stream(int index, int id) { current_streams[index] = id; }

EXPORT int64_t allocated_bytes(int index) { return usages[index].bytes; }
EXPORT int64_t peak_bytes(int index) { return usages[index].peak; }
EXPORT void reset_peak(int index) { usages[index].peak = usages[index].bytes.load(); }
EXPORT int64_t get_limit(int index) { return usages[index].limit; }
EXPORT void set_limit(int index, int64_t bytes) { usages[index].limit = bytes; }

EXPORT int64_t count_pinned_blocks() {
    const std::lock_guard lock(pinned_mutex);
    return int64_t(pinned_blocks.size());
}
