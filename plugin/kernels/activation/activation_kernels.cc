// Compiled once for each instruction set.
#include "kernels/activation/elementwise.h"

namespace glufuse {

extern const ActivationKernels GLUFUSE_TABLE(activation) = {
    .swish = Swish,
    .glu = Glu,
};

}  // namespace glufuse
