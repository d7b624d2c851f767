// Choosing the kernels for this processor.
#pragma once

#include <vector>

#include "kernels/kernels.h"

namespace glufuse {

struct AttentionKernels;
struct ConvKernels;

struct InstructionSet {
  const char* name;
  const FloatKernels* floats;
  const IntegerKernels* integers;
  const AttentionKernels* attention;
  const ConvKernels* conv;
};

// Those that this processor runs, best last.
const std::vector<InstructionSet>& AvailableInstructionSets();

// The best one, or the one that GLUFUSE_ISA names. Throws if that one does not run here.
const InstructionSet& ChooseInstructionSet();

}  // namespace glufuse
