// The library's entry point, and the C callbacks through which ONNX Runtime reaches each op.
#include <array>
#include <deque>
#include <map>
#include <mutex>

#include "host/aliasing.h"
#include "host/early_wake.h"
#include "host/registry.h"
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

// One signature of one name.
struct RegisteredOp : CustomOp {
  RegisteredOp(const Runtime& host, const NamedOp& op, const Signature& types);
  static const RegisteredOp& From(const CustomOp* op) {
    return *static_cast<const RegisteredOp*>(op);
  }

  const Runtime& runtime;
  const std::string& name;
  const OpDefinition& definition;
  const Signature& signature;
};

struct Node {
  const RegisteredOp& op;
  Signature types;
  std::unique_ptr<Kernel> kernel;
};

Status* CreateNode(const CustomOp* self, const Slot*, const KernelInfo* info, void** node) {
  const RegisteredOp& op = RegisteredOp::From(self);
  return Guard(op.runtime, op.name, [&] {
    const NodeAttributes attributes(op.runtime, info);
    const Signature types = op.definition.CheckInputs(attributes);
    RequireTypes(attributes.OutputTypes(), types.outputs, "output");
    *node = new Node{op, types, op.definition.create(attributes, ChooseInstructionSet())};
  });
}

Status* RunNode(void* opaque, KernelContext* kernel_context) {
  const Node& node = *static_cast<const Node*>(opaque);
  return Guard(node.op.runtime, node.op.name, [&] {
    EarlyWake::NoteNode();
    RunContext context(node.op.runtime, kernel_context);
    RunWithoutAliasing(node.op.definition, node.types, *node.kernel, context);
  });
}

// ONNX Runtime ignores the status. A node that cannot be inferred fails when it is created or run.
Status* InferNode(const CustomOp* self, InferContext* context) {
  const RegisteredOp& op = RegisteredOp::From(self);
  op.runtime.Succeeded(
      Guard(op.runtime, op.name, [&] { InferOutputs(op.runtime, op.definition, context); }));
  return nullptr;
}

int Characteristic(Variadic variadic, const std::vector<Type>& declared, size_t index) {
  return variadic != Variadic::kNo && index + 1 == declared.size() ? kVariadic : kRequired;
}

// The callback is not told which op it is for, so each input has one of its own.
template <int Input>
size_t InputIsOutput(int** inputs, int** outputs) {
  static int input = Input, output = 0;
  *inputs = &input;
  *outputs = &output;
  return 1;
}
constexpr std::array kInputIsOutput = {InputIsOutput<0>, InputIsOutput<1>, InputIsOutput<2>,
                                       InputIsOutput<3>, InputIsOutput<4>};

RegisteredOp::RegisteredOp(const Runtime& host, const NamedOp& op, const Signature& types)
    : CustomOp{}, runtime(host), name(op.name), definition(*op.definition), signature(types) {
  version = kApiVersion;
  GetName = [](const CustomOp* self) { return From(self).name.c_str(); };
  GetExecutionProviderType = [](const CustomOp*) { return "CPUExecutionProvider"; };

  GetInputType = [](const CustomOp* self, size_t i) { return int(From(self).signature.inputs[i]); };
  GetInputTypeCount = [](const CustomOp* self) { return From(self).signature.inputs.size(); };
  GetInputCharacteristic = [](const CustomOp* self, size_t i) {
    return Characteristic(From(self).definition.schema.inputs, From(self).signature.inputs, i);
  };
  GetVariadicInputMinArity = [](const CustomOp* self) {
    return MinRepeats(From(self).signature.inputs);
  };
  GetVariadicInputHomogeneity = [](const CustomOp* self) {
    return int(From(self).definition.schema.inputs == Variadic::kSameType);
  };

  GetOutputType = [](const CustomOp* self, size_t i) {
    return int(From(self).signature.outputs[i]);
  };
  GetOutputTypeCount = [](const CustomOp* self) { return From(self).signature.outputs.size(); };
  GetOutputCharacteristic = [](const CustomOp* self, size_t i) {
    return Characteristic(From(self).definition.schema.outputs, From(self).signature.outputs, i);
  };
  GetVariadicOutputMinArity = [](const CustomOp* self) {
    return MinRepeats(From(self).signature.outputs);
  };
  GetVariadicOutputHomogeneity = [](const CustomOp* self) {
    return int(From(self).definition.schema.outputs == Variadic::kSameType);
  };

  GetInputMemoryType = [](const CustomOp*, size_t) { return kDefaultMemory; };
  GetStartVersion = [](const CustomOp*) { return 1; };
  GetEndVersion = [](const CustomOp*) { return int{INT32_MAX}; };
  CreateKernelV2 = CreateNode;
  KernelComputeV2 = RunNode;
  KernelDestroy = [](void* node) { delete static_cast<Node*>(node); };
  if (definition.output_shape) InferOutputShapeFn = InferNode;
  for (size_t input = 0; input < kInputIsOutput.size() && !GetMayInplace; ++input) {
    if (!definition.AllowsInPlace(input, 0)) continue;
    GetMayInplace = kInputIsOutput[input];
    ReleaseMayInplace = [](int*, int*) {};
  }
}

// The ops of one domain: all of them, or those that `names` lists between spaces.
struct Registration {
  Registration(const Slot* table, const char* version, const std::string& names)
      : runtime(table, version) {
    runtime.Check(runtime.CreateCustomOpDomain("glufuse", &domain));
    for (const NamedOp& op : Registry::Get().ops()) {
      if (!names.empty() && (" " + names + " ").find(" " + op.name + " ") == std::string::npos)
        continue;
      for (const Signature& types : op.definition->schema.signatures) {
        runtime.Check(runtime.CustomOpDomain_Add(domain, &ops.emplace_back(runtime, op, types)));
      }
    }
  }

  Runtime runtime;
  std::deque<RegisteredOp> ops;
  Domain* domain = nullptr;
};

// A registration is made once for each copy of ONNX Runtime and list of names. It is never
// destroyed, because sessions may outlive this library's static destructors.
const Registration& RegistrationFor(const Slot* table, const char* version,
                                    const std::string& names) {
  static std::mutex mutex;
  static auto& registrations = *new std::map<std::pair<const Slot*, std::string>, Registration>;
  const std::lock_guard lock(mutex);
  return registrations.try_emplace({table, names}, table, version, names).first->second;
}

// Returns an empty string if the entry is not set.
std::string ConfigEntry(const Runtime& api, const SessionOptions* options, const char* key) {
  int is_set = 0;
  api.Check(api.HasSessionConfigEntry(options, key, &is_set));
  if (!is_set) return {};
  size_t size = 0;
  api.Check(api.GetSessionConfigEntry(options, key, nullptr, &size));
  std::vector<char> value(size);
  api.Check(api.GetSessionConfigEntry(options, key, value.data(), &size));
  return value.data();
}

}  // namespace

// Returns the name of the instruction set in use, or null if GLUFUSE_ISA asks for one that this
// processor lacks.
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
    return create_status(kInvalidArgument, "glufuse needs ONNX Runtime 1.20 or newer");
  }
  return Guard(Api(table), "library", [&] {
    ChooseInstructionSet();
    const char* version = base->GetVersionString();
    const Runtime& runtime = RegistrationFor(table, version, "").runtime;
    // A domain that is added twice makes every session with these options fail.
    if (!ConfigEntry(runtime, options, "glufuse.registered").empty()) return;
    // Each op adds to the time that a session takes to start, so a caller may name those it needs.
    const std::string names = ConfigEntry(runtime, options, "glufuse.ops");
    runtime.Check(
        runtime.AddCustomOpDomain(options, RegistrationFor(table, version, names).domain));
    runtime.Check(runtime.AddSessionConfigEntry(options, "glufuse.registered", "1"));
  });
}

}  // namespace glufuse::ort
