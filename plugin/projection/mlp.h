// An MLP: one projection and an activation, or two and a gate, and then a projection down.
#pragma once

#include "projection/kernel.h"

namespace glufuse {

class Mlp : public ProjectionKernel {
 public:
  Mlp(const ProjectionSpec& projections, const Attributes& attributes, const InstructionSet& set);
  void Run(Context& context) const override;

 private:
  size_t HiddenSize() const { return matrices_[0].N(); }
  size_t HiddenTile() const { return std::min(plan_.tile, HiddenSize()); }
  // The output's sums have to be carried if the hidden layer takes several tiles.
  size_t TotalsRowBytes() const;
};

}  // namespace glufuse
