#include "ort/host.h"

#include <cstdio>
#include <exception>

#include "host/early_wake.h"

namespace glufuse::ort {

constexpr size_t kMaxValues = 8;  // The maximum length of a list or tensor attribute.

Runtime::Runtime(const Slot* table, const char* version) : Api(table) {
  int major = 0, minor = 0;
  std::sscanf(version, "%d.%d", &major, &minor);
  const std::pair release(major, minor);
  conventions.saturates_int32_sums = release >= std::pair(1, 27);
  conventions.windows_exclude_the_query = release < std::pair(1, 24);
  conventions.pools_keep_partial_windows = release >= std::pair(1, 21);
  conventions.lowest_scores_give_zeros = release >= std::pair(1, 28);
  if (release >= std::pair(1, 24)) newer.emplace(table);
  Check(CreateCpuMemoryInfo(kArenaAllocator, kDefaultMemory, &cpu_memory));
}

void Runtime::Check(Status* status) const {
  if (!status) return;
  const Owned<Status> owned(status, ReleaseStatus);
  throw std::runtime_error(GetErrorMessage(status));
}

bool Runtime::Succeeded(Status* status) const {
  if (!status) return true;
  ReleaseStatus(status);
  return false;
}

Type Runtime::TypeOf(const TensorInfo* info) const {
  int type = 0;
  Check(GetTensorElementType(info, &type));
  return Type(type);
}

Shape Runtime::ShapeOf(const TensorInfo* info) const {
  size_t rank = 0;
  Check(GetDimensionsCount(info, &rank));
  Shape shape(rank);
  Check(GetDimensions(info, shape.data(), rank));
  return shape;
}

void* Runtime::DataOf(const Value* value) const {
  void* data = nullptr;
  Check(GetTensorMutableData(const_cast<Value*>(value), &data));
  return data;
}

Tensor Runtime::Read(const Value* value) const {
  if (newer) {  // The newer call saves several allocations on each run.
    int type = 0;
    const int64_t* sizes = nullptr;
    size_t rank = 0;
    Check(newer->GetTensorElementTypeAndShapeDataReference(value, &type, &sizes, &rank));
    return {Type(type), Shape(sizes, sizes + rank), DataOf(value)};
  }
  TensorInfo* info = nullptr;
  Check(GetTensorTypeAndShape(value, &info));
  const Owned<TensorInfo> owned(info, ReleaseTensorTypeAndShapeInfo);
  return {TypeOf(info), ShapeOf(info), DataOf(value)};
}

NodeAttributes::NodeAttributes(const Runtime& runtime, const KernelInfo* info)
    : runtime_(runtime), info_(info) {
  const auto read_types = [&](const char* what, auto get_count, auto get_type) {
    size_t count = 0;
    runtime.Check(get_count(info, &count));
    std::vector<Type> types;
    for (size_t i = 0; i < count; ++i) {
      TypeInfo* type = nullptr;
      const bool exists = runtime.Succeeded(get_type(info, i, &type));
      const Owned<TypeInfo> owned(type, runtime.ReleaseTypeInfo);
      const TensorInfo* tensor = nullptr;
      if (exists) runtime.Check(runtime.CastTypeInfoToTensorInfo(type, &tensor));
      if (!tensor) Fail(what + std::to_string(i) + " is missing, or is not a tensor");
      types.push_back(runtime.TypeOf(tensor));
    }
    return types;
  };
  types_.inputs =
      read_types("input ", runtime.KernelInfo_GetInputCount, runtime.KernelInfo_GetInputTypeInfo);
  types_.outputs = read_types("output ", runtime.KernelInfo_GetOutputCount,
                              runtime.KernelInfo_GetOutputTypeInfo);
}

std::optional<int64_t> NodeAttributes::FindInt(const std::string& name) const {
  int64_t value = 0;
  if (!runtime_.Succeeded(runtime_.KernelInfoGetAttribute_int64(info_, name.c_str(), &value)))
    return {};
  return value;
}

std::optional<float> NodeAttributes::FindFloat(const std::string& name) const {
  float value = 0;
  Status* status = runtime_.KernelInfoGetAttribute_float(info_, name.c_str(), &value);
  return runtime_.Succeeded(status) ? std::optional(value) : std::nullopt;
}

std::optional<std::string> NodeAttributes::FindString(const std::string& name) const {
  size_t size = 0;  // It includes the terminating zero.
  Status* status = runtime_.KernelInfoGetAttribute_string(info_, name.c_str(), nullptr, &size);
  if (!runtime_.Succeeded(status) || size == 0) return {};
  std::string value(size, ' ');
  runtime_.Check(runtime_.KernelInfoGetAttribute_string(info_, name.c_str(), value.data(), &size));
  value.pop_back();
  return value;
}

std::optional<Shape> NodeAttributes::FindInts(const std::string& name) const {
  int64_t values[kMaxValues];
  size_t count = kMaxValues;
  Status* status = runtime_.KernelInfoGetAttributeArray_int64(info_, name.c_str(), values, &count);
  return runtime_.Succeeded(status) ? std::optional(Shape(values, values + count)) : std::nullopt;
}

std::optional<std::vector<double>> NodeAttributes::FindTensor(const std::string& name,
                                                              Type type) const {
  Allocator* allocator = nullptr;
  runtime_.Check(runtime_.GetAllocatorWithDefaultOptions(&allocator));
  Value* value = nullptr;
  if (!runtime_.Succeeded(
          runtime_.KernelInfoGetAttribute_tensor(info_, name.c_str(), allocator, &value))) {
    return {};
  }
  const Owned<Value> owned(value, runtime_.ReleaseValue);
  const Tensor tensor = runtime_.Read(value);
  const size_t count = ElementCount(tensor.shape);
  if (tensor.type != type || count > kMaxValues) return {};
  const auto values = [&](const auto* first) { return std::vector<double>(first, first + count); };
  if (type == Type::kFloat32) return values(static_cast<const float*>(tensor.data));
  return values(static_cast<const int64_t*>(tensor.data));
}

std::optional<Tensor> NodeAttributes::ConstantInput(size_t index) const {
  int is_constant = 0;
  const Value* value = nullptr;
  runtime_.Check(runtime_.KernelInfoGetConstantInput_tensor(info_, index, &is_constant, &value));
  return is_constant && value ? std::optional(runtime_.Read(value)) : std::nullopt;
}

std::optional<std::string> NodeAttributes::SessionOption(const char* name) const {
  if (!runtime_.newer) return {};
  KeyValuePairs* entries = nullptr;
  runtime_.Check(runtime_.newer->KernelInfo_GetConfigEntries(info_, &entries));
  const Owned<KeyValuePairs> owned(entries, runtime_.newer->ReleaseKeyValuePairs);
  const char* value = runtime_.newer->GetKeyValue(entries, name);
  return value ? std::optional<std::string>(value) : std::nullopt;
}

const Value* RunContext::InputValue(size_t index) const {
  const Value* value = nullptr;
  runtime_.Check(runtime_.KernelContext_GetInput(context_, index, &value));
  if (!value) Fail("input " + std::to_string(index) + " is missing");
  return value;
}

Tensor RunContext::Input(size_t index) { return runtime_.Read(InputValue(index)); }

const void* RunContext::ConstantData(size_t index) { return runtime_.DataOf(InputValue(index)); }

void* RunContext::Output(const Shape& shape, size_t index) {
  Value* value = nullptr;
  runtime_.Check(
      runtime_.KernelContext_GetOutput(context_, index, shape.data(), shape.size(), &value));
  if (!value) Fail("output " + std::to_string(index) + " is missing");
  return runtime_.DataOf(value);
}

// KernelContext_GetScratchBuffer crashes on the CPU up to ONNX Runtime 1.22. This allocator draws
// on the same arena.
void* RunContext::Allocate(size_t bytes) {
  const std::lock_guard lock(mutex_);
  if (!allocator_) {
    Allocator* allocator = nullptr;
    runtime_.Check(runtime_.KernelContext_GetAllocator(context_, runtime_.cpu_memory, &allocator));
    allocator_.reset(allocator);
  }
  void* block = nullptr;
  runtime_.Check(runtime_.AllocatorAlloc(allocator_.get(), bytes, &block));
  if (!block) throw std::bad_alloc();
  return block;
}

void RunContext::Free(void* block) noexcept {
  runtime_.Succeeded(runtime_.AllocatorFree(allocator_.get(), block));
}

// An exception must not unwind through the pool's threads, so it is carried back to this one.
void RunContext::ParallelFor(size_t tasks, const std::function<void(size_t)>& task) {
  EarlyWake::NoteParallelStep();
  std::exception_ptr failure;
  auto guarded = [&](size_t index) {
    try {
      task(index);
    } catch (...) {
      const std::lock_guard lock(mutex_);
      failure = std::current_exception();
    }
  };
  const auto call = [](void* body, size_t index) {
    (*static_cast<decltype(guarded)*>(body))(index);
  };
  runtime_.Check(runtime_.KernelContext_ParallelFor(context_, call, tasks, 0, &guarded));
  if (failure) std::rethrow_exception(failure);
}

}  // namespace glufuse::ort
