// The library's entry point, and the C callbacks through which ONNX Runtime reaches each op.
#include <deque>
#include <map>
#include <mutex>

#include "host/aliasing.h"
#include "ort/host.h"
#include "ort/system.h"

namespace glufuse::ort {
namespace {

// No exception may cross the C boundary.
template <class Body>
Status* Guard(const Api& api, const std::string& subject, Body body) noexcept {
  try {
    body();
    return nullptr;
  } catch (const std::exception& error) {
    return api.CreateStatus(kInvalidArgument, ("glufuse " + subject + ": " + error.what()).c_str());
  }
}

struct RegisteredOp : CustomOp {
  RegisteredOp(const Runtime& host, const OpDefinition& op);
  static const RegisteredOp& From(const CustomOp* op) {
    return *static_cast<const RegisteredOp*>(op);
  }

  const Runtime& runtime;
  const OpDefinition& definition;
};

struct Node {
  const RegisteredOp& op;
  std::unique_ptr<Kernel> kernel;
};

Status* CreateNode(const CustomOp* self, const Slot*, const KernelInfo* info, void** node) {
  const RegisteredOp& op = RegisteredOp::From(self);
  return Guard(op.runtime, op.definition.name, [&] {
    *node = new Node{
        op, op.definition.create(NodeAttributes(op.runtime, info), ChooseInstructionSet())};
  });
}

Status* RunNode(void* opaque, KernelContext* kernel_context) {
  const Node& node = *static_cast<const Node*>(opaque);
  return Guard(node.op.runtime, node.op.definition.name, [&] {
    RunContext context(node.op.runtime, kernel_context);
    RunWithoutAliasing(node.op.definition, *node.kernel, context);
  });
}

// ONNX Runtime drops the status. A node that cannot be inferred fails when it is created or run.
Status* InferNode(const CustomOp* self, InferContext* context) {
  const RegisteredOp& op = RegisteredOp::From(self);
  op.runtime.Succeeded(Guard(op.runtime, op.definition.name,
                             [&] { InferOutput(op.runtime, op.definition, context); }));
  return nullptr;
}

size_t FirstInputIsOutput(int** inputs, int** outputs) {
  static int first = 0;
  *inputs = *outputs = &first;
  return 1;
}

RegisteredOp::RegisteredOp(const Runtime& host, const OpDefinition& op)
    : CustomOp{}, runtime(host), definition(op) {
  version = kApiVersion;
  GetName = [](const CustomOp* self) { return From(self).definition.name.c_str(); };
  GetExecutionProviderType = [](const CustomOp*) { return "CPUExecutionProvider"; };
  GetInputType = [](const CustomOp* self, size_t i) {
    return int(From(self).definition.inputs[i]);
  };
  GetInputTypeCount = [](const CustomOp* self) { return From(self).definition.inputs.size(); };
  GetOutputType = [](const CustomOp* self, size_t i) {
    return int(From(self).definition.outputs[i]);
  };
  GetOutputTypeCount = [](const CustomOp* self) { return From(self).definition.outputs.size(); };
  GetInputCharacteristic = [](const CustomOp*, size_t) { return kRequiredInput; };
  GetOutputCharacteristic = GetInputCharacteristic;
  GetInputMemoryType = [](const CustomOp*, size_t) { return kDefaultMemory; };
  GetStartVersion = [](const CustomOp*) { return 1; };
  GetEndVersion = [](const CustomOp*) { return int{INT32_MAX}; };
  CreateKernelV2 = CreateNode;
  KernelComputeV2 = RunNode;
  KernelDestroy = [](void* node) { delete static_cast<Node*>(node); };
  InferOutputShapeFn = InferNode;
  if (op.AllowsInPlace(0, 0)) {
    GetMayInplace = FirstInputIsOutput;
    ReleaseMayInplace = [](int*, int*) {};
  }
}

struct Registration {
  Registration(const Slot* table, const char* version) : runtime(table, version) {
    runtime.Check(runtime.CreateCustomOpDomain("glufuse", &domain));
    for (const OpDefinition& op : AllOps()) {
      runtime.Check(runtime.CustomOpDomain_Add(domain, &ops.emplace_back(runtime, op)));
    }
  }

  Runtime runtime;
  std::deque<RegisteredOp> ops;
  Domain* domain = nullptr;
};

// Made once and never destroyed: sessions may outlive this library's static destructors.
const Registration& RegistrationFor(const Slot* table, const char* version) {
  static std::mutex mutex;
  static auto& registrations = *new std::map<const Slot*, Registration>;
  const std::lock_guard lock(mutex);
  return registrations.try_emplace(table, table, version).first->second;
}

}  // namespace

// Its name, or null if GLUFUSE_ISA asks for one that this processor lacks.
GLUFUSE_EXPORT const char* GlufuseInstructionSet() noexcept {
  try {
    return ChooseInstructionSet().name;
  } catch (const std::exception&) {
    return nullptr;
  }
}

GLUFUSE_EXPORT Status* RegisterCustomOps(SessionOptions* options, const ApiBase* base) {
  StayLoaded();
  const Slot* table = base->GetApi(kApiVersion);
  if (!table) {
    const auto create_status = reinterpret_cast<decltype(Api::CreateStatus)>(base->GetApi(1)[0]);
    return create_status(kInvalidArgument, "glufuse needs ONNX Runtime 1.18 or newer");
  }
  return Guard(Api(table), "library", [&] {
    ChooseInstructionSet();
    const Registration& registration = RegistrationFor(table, base->GetVersionString());
    const Runtime& runtime = registration.runtime;
    // A domain that is added twice makes every session with these options fail.
    int registered = 0;
    runtime.Check(runtime.HasSessionConfigEntry(options, "glufuse.registered", &registered));
    if (registered) return;
    runtime.Check(runtime.AddCustomOpDomain(options, registration.domain));
    runtime.Check(runtime.AddSessionConfigEntry(options, "glufuse.registered", "1"));
  });
}

}  // namespace glufuse::ort
