// An RMS normalization of each group of values, times the activation of a gate.
#include "activation/attributes.h"
#include "host/registry.h"
#include "host/workers.h"
#include "norm/family.h"

namespace glufuse {
namespace {

class GatedRmsNorm : public Kernel {
 public:
  GatedRmsNorm(const Attributes& attributes, const InstructionSet& set)
      : kernels_(NormKernelsFor(set)),
        plan_(attributes),
        activation_(ReadNamedActivation(attributes, /*has_value=*/false)),
        epsilon_(attributes.Finite("epsilon")) {}

  void Run(Context& context) const override {
    const Tensor x = context.Input(0), weights = context.Input(1);
    const float* gates = FloatsOfShape(context.Input(2), x.shape, "the gate");
    const size_t size = ElementCount(weights.shape);
    if (x.shape.empty() || size == 0 || size_t(x.shape.back()) % size) {
      Fail("the input's shape " + Describe(x.shape) + " does not end in whole groups of " +
           std::to_string(size));
    }
    float* const y = static_cast<float*>(context.Output(x.shape));
    const size_t rows = ElementCount(x.shape) / size;
    ForEachRange(context, rows, Grain(rows, size, plan_.tile), [&](size_t begin, size_t end) {
      const size_t start = begin * size;
      kernels_.gated_rms(
          {static_cast<const float*>(x.data) + start, static_cast<const float*>(weights.data),
           epsilon_, y + start, end - begin, size},
          activation_, gates + start);
    });
  }

 private:
  const NormKernels& kernels_;
  Plan plan_;
  Activation activation_;
  float epsilon_;
};

}  // namespace

void RegisterNorm(Registry& registry) {
  registry.AddPool("GatedRMSNorm", 2,
                   {.schema = Float32Schema(),
                    .node_types = [](const Attributes&) { return Float32Signature(3, 1); },
                    .output_shape = SameShapeAsInput,
                    .create = Creator<GatedRmsNorm>()});
}

}  // namespace glufuse
