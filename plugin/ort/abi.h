// The few parts of ONNX Runtime's C API, version 18, that this library uses. No ONNX Runtime
// wheel ships the headers; testing/check_abi.cc holds these declarations against the official one.
#pragma once

#include <cstddef>
#include <cstdint>

namespace glufuse::ort {

constexpr uint32_t kApiVersion = 18;

struct Allocator;
struct Attribute;
struct Domain;
struct InferContext;
struct KernelContext;
struct KernelInfo;
struct KeyValuePairs;
struct MemoryInfo;
struct SessionOptions;
struct Status;
struct TensorInfo;
struct TypeInfo;
struct Value;
struct CustomOp;

constexpr int kInvalidArgument = 2;
constexpr int kArenaAllocator = 1;
constexpr int kDefaultMemory = 0;
constexpr int kRequired = 0;
constexpr int kVariadic = 2;
constexpr int kIntAttribute = 1;

// Each row: index in the API's table of functions, name, result, parameters.
// clang-format off
#define GLUFUSE_ORT_FUNCTIONS(X)                                                                   \
  X(0, CreateStatus, Status*, (int, const char*))                                                  \
  X(2, GetErrorMessage, const char*, (const Status*))                                              \
  X(26, CreateCustomOpDomain, Status*, (const char*, Domain**))                                    \
  X(27, CustomOpDomain_Add, Status*, (Domain*, const CustomOp*))                                   \
  X(28, AddCustomOpDomain, Status*, (SessionOptions*, Domain*))                                    \
  X(51, GetTensorMutableData, Status*, (Value*, void**))                                           \
  X(55, CastTypeInfoToTensorInfo, Status*, (const TypeInfo*, const TensorInfo**))                  \
  X(57, CreateTensorTypeAndShapeInfo, Status*, (TensorInfo**))                                     \
  X(58, SetTensorElementType, Status*, (TensorInfo*, int))                                         \
  X(59, SetDimensions, Status*, (TensorInfo*, const int64_t*, size_t))                             \
  X(60, GetTensorElementType, Status*, (const TensorInfo*, int*))                                  \
  X(61, GetDimensionsCount, Status*, (const TensorInfo*, size_t*))                                 \
  X(62, GetDimensions, Status*, (const TensorInfo*, int64_t*, size_t))                             \
  X(63, GetSymbolicDimensions, Status*, (const TensorInfo*, const char**, size_t))                 \
  X(65, GetTensorTypeAndShape, Status*, (const Value*, TensorInfo**))                              \
  X(69, CreateCpuMemoryInfo, Status*, (int, int, MemoryInfo**))                                    \
  X(75, AllocatorAlloc, Status*, (Allocator*, size_t, void**))                                     \
  X(76, AllocatorFree, Status*, (Allocator*, void*))                                               \
  X(78, GetAllocatorWithDefaultOptions, Status*, (Allocator**))                                    \
  X(85, KernelInfoGetAttribute_float, Status*, (const KernelInfo*, const char*, float*))           \
  X(86, KernelInfoGetAttribute_int64, Status*, (const KernelInfo*, const char*, int64_t*))         \
  X(87, KernelInfoGetAttribute_string, Status*, (const KernelInfo*, const char*, char*, size_t*))  \
  X(90, KernelContext_GetInput, Status*, (const KernelContext*, size_t, const Value**))            \
  X(91, KernelContext_GetOutput, Status*,                                                          \
    (KernelContext*, size_t, const int64_t*, size_t, Value**))                                     \
  X(93, ReleaseStatus, void, (Status*))                                                            \
  X(96, ReleaseValue, void, (Value*))                                                              \
  X(98, ReleaseTypeInfo, void, (TypeInfo*))                                                        \
  X(99, ReleaseTensorTypeAndShapeInfo, void, (TensorInfo*))                                        \
  X(130, AddSessionConfigEntry, Status*, (SessionOptions*, const char*, const char*))              \
  X(132, ReleaseAllocator, void, (Allocator*))                                                     \
  X(163, KernelInfoGetAttributeArray_int64, Status*,                                               \
    (const KernelInfo*, const char*, int64_t*, size_t*))                                           \
  X(230, KernelInfo_GetInputCount, Status*, (const KernelInfo*, size_t*))                          \
  X(231, KernelInfo_GetOutputCount, Status*, (const KernelInfo*, size_t*))                         \
  X(234, KernelInfo_GetInputTypeInfo, Status*, (const KernelInfo*, size_t, TypeInfo**))            \
  X(235, KernelInfo_GetOutputTypeInfo, Status*, (const KernelInfo*, size_t, TypeInfo**))           \
  X(236, KernelInfoGetAttribute_tensor, Status*,                                                   \
    (const KernelInfo*, const char*, Allocator*, Value**))                                         \
  X(237, HasSessionConfigEntry, Status*, (const SessionOptions*, const char*, int*))               \
  X(238, GetSessionConfigEntry, Status*, (const SessionOptions*, const char*, char*, size_t*)) \
  X(249, KernelInfoGetConstantInput_tensor, Status*,                                               \
    (const KernelInfo*, size_t, int*, const Value**))                                              \
  X(253, KernelContext_GetAllocator, Status*,                                                      \
    (const KernelContext*, const MemoryInfo*, Allocator**))                                        \
  X(267, ShapeInferContext_GetInputCount, Status*, (const InferContext*, size_t*))                 \
  X(268, ShapeInferContext_GetInputTypeShape, Status*, (const InferContext*, size_t, TensorInfo**))\
  X(269, ShapeInferContext_GetAttribute, Status*,                                                  \
    (const InferContext*, const char*, const Attribute**))                                         \
  X(270, ShapeInferContext_SetOutputTypeShape, Status*,                                            \
    (const InferContext*, size_t, const TensorInfo*))                                              \
  X(271, SetSymbolicDimensions, Status*, (TensorInfo*, const char**, size_t))                      \
  X(272, ReadOpAttr, Status*, (const Attribute*, int, void*, size_t, size_t*))                     \
  X(274, KernelContext_ParallelFor, Status*,                                                       \
    (const KernelContext*, void (*)(void*, size_t), size_t, size_t, void*))

// Since ONNX Runtime 1.24.
#define GLUFUSE_NEWER_ORT_FUNCTIONS(X)                                                             \
  X(297, GetKeyValue, const char*, (const KeyValuePairs*, const char*))                            \
  X(300, ReleaseKeyValuePairs, void, (KeyValuePairs*))                                             \
  X(391, KernelInfo_GetConfigEntries, Status*, (const KernelInfo*, KeyValuePairs**))               \
  X(414, GetTensorElementTypeAndShapeDataReference, Status*,                                       \
    (const Value*, int*, const int64_t**, size_t*))
// clang-format on

using Slot = void (*)();

struct ApiBase {
  const Slot* (*GetApi)(uint32_t version);
  const char* (*GetVersionString)();
};

#define GLUFUSE_BIND(index, name, Result, parameters) \
  name = reinterpret_cast<decltype(name)>(table[index]);
#define GLUFUSE_DECLARE(index, name, Result, parameters) Result(*name) parameters;

struct Api {
  explicit Api(const Slot* table){
      GLUFUSE_ORT_FUNCTIONS(GLUFUSE_BIND)} GLUFUSE_ORT_FUNCTIONS(GLUFUSE_DECLARE)
};

struct NewerApi {
  explicit NewerApi(const Slot* table){
      GLUFUSE_NEWER_ORT_FUNCTIONS(GLUFUSE_BIND)} GLUFUSE_NEWER_ORT_FUNCTIONS(GLUFUSE_DECLARE)
};

#undef GLUFUSE_BIND
#undef GLUFUSE_DECLARE

// The slots that we leave null are unnamed.
struct CustomOp {
  uint32_t version;
  Slot unused_1;
  const char* (*GetName)(const CustomOp*);
  const char* (*GetExecutionProviderType)(const CustomOp*);
  int (*GetInputType)(const CustomOp*, size_t);
  size_t (*GetInputTypeCount)(const CustomOp*);
  int (*GetOutputType)(const CustomOp*, size_t);
  size_t (*GetOutputTypeCount)(const CustomOp*);
  Slot unused_2;
  void (*KernelDestroy)(void*);
  int (*GetInputCharacteristic)(const CustomOp*, size_t);
  int (*GetOutputCharacteristic)(const CustomOp*, size_t);
  int (*GetInputMemoryType)(const CustomOp*, size_t);
  int (*GetVariadicInputMinArity)(const CustomOp*);
  int (*GetVariadicInputHomogeneity)(const CustomOp*);
  int (*GetVariadicOutputMinArity)(const CustomOp*);
  int (*GetVariadicOutputHomogeneity)(const CustomOp*);
  Status* (*CreateKernelV2)(const CustomOp*, const Slot*, const KernelInfo*, void**);
  Status* (*KernelComputeV2)(void*, KernelContext*);
  Status* (*InferOutputShapeFn)(const CustomOp*, InferContext*);
  int (*GetStartVersion)(const CustomOp*);
  int (*GetEndVersion)(const CustomOp*);
  size_t (*GetMayInplace)(int**, int**);
  void (*ReleaseMayInplace)(int*, int*);
  Slot unused_3[2];
};

}  // namespace glufuse::ort
