// Compiles only if ort/abi.h agrees with ONNX Runtime's own header.
#include <onnxruntime_c_api.h>

#include <type_traits>

#include "ort/abi.h"

namespace glufuse::ort {

// The two sides name different opaque types, so functions are compared by the sizes of their
// parameters, and by which of those are pointers.
template <class... Ours, class... Theirs, class A, class B>
constexpr bool Alike(A (*)(Ours...), B (*)(Theirs...)) {
  return std::is_pointer_v<A> == std::is_pointer_v<B> &&
         ((sizeof(Ours) == sizeof(Theirs)) && ...) &&
         ((std::is_pointer_v<Ours> == std::is_pointer_v<Theirs>) && ...);
}

struct Functions : Api, NewerApi {};

#define CHECK_FUNCTION(index, name, Result, parameters)          \
  static_assert(offsetof(OrtApi, name) == index * sizeof(Slot)); \
  static_assert(Alike(decltype(Functions::name){}, decltype(OrtApi::name){}));
GLUFUSE_ORT_FUNCTIONS(CHECK_FUNCTION)

#if ORT_API_VERSION >= 24
GLUFUSE_NEWER_ORT_FUNCTIONS(CHECK_FUNCTION)
#endif

#define CHECK_MEMBER(Ours, Theirs, name)                         \
  static_assert(offsetof(Ours, name) == offsetof(Theirs, name)); \
  static_assert(Alike(decltype(Ours::name){}, decltype(Theirs::name){}));
CHECK_MEMBER(ApiBase, OrtApiBase, GetApi)
CHECK_MEMBER(ApiBase, OrtApiBase, GetVersionString)

#define CHECK_CALLBACK(name) CHECK_MEMBER(CustomOp, OrtCustomOp, name)
CHECK_CALLBACK(GetName)
CHECK_CALLBACK(GetExecutionProviderType)
CHECK_CALLBACK(GetInputType)
CHECK_CALLBACK(GetInputTypeCount)
CHECK_CALLBACK(GetOutputType)
CHECK_CALLBACK(GetOutputTypeCount)
CHECK_CALLBACK(KernelDestroy)
CHECK_CALLBACK(GetInputCharacteristic)
CHECK_CALLBACK(GetOutputCharacteristic)
CHECK_CALLBACK(GetInputMemoryType)
CHECK_CALLBACK(GetVariadicInputMinArity)
CHECK_CALLBACK(GetVariadicInputHomogeneity)
CHECK_CALLBACK(GetVariadicOutputMinArity)
CHECK_CALLBACK(GetVariadicOutputHomogeneity)
CHECK_CALLBACK(CreateKernelV2)
CHECK_CALLBACK(KernelComputeV2)
CHECK_CALLBACK(InferOutputShapeFn)
CHECK_CALLBACK(GetStartVersion)
CHECK_CALLBACK(GetEndVersion)
CHECK_CALLBACK(GetMayInplace)
CHECK_CALLBACK(ReleaseMayInplace)
static_assert(sizeof(CustomOp) == offsetof(OrtCustomOp, ReleaseAliasMap) + sizeof(Slot));

static_assert(kApiVersion <= ORT_API_VERSION);
static_assert(kInvalidArgument == ORT_INVALID_ARGUMENT);
static_assert(kArenaAllocator == OrtArenaAllocator);
static_assert(kDefaultMemory == OrtMemTypeDefault);
static_assert(kRequired == INPUT_OUTPUT_REQUIRED);
static_assert(kVariadic == INPUT_OUTPUT_VARIADIC);
static_assert(kIntAttribute == ORT_OP_ATTR_INT);

}  // namespace glufuse::ort
