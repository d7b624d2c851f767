// An MLP: an up projection and an activation, or two projections and a GLU, followed by a down
// projection.
#pragma once

#include "projection/kernel.h"

namespace glufuse {

class Mlp : public ProjectionKernel {
 public:
  Mlp(const ProjectionSpec& spec, const Attributes& attributes, const InstructionSet& set);
  void Run(Context& context) const override;

 private:
  size_t HiddenSize() const { return matrices_[0].N(); }
  size_t HiddenTile() const { return std::min(plan_.tile, HiddenSize()); }
  // If the hidden layer takes several tiles, each row needs this much memory to carry the output's
  // sums between them.
  size_t TotalsRowBytes() const;
};

}  // namespace glufuse
