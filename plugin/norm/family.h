// The normalizations. Attention uses their kernels too.
#pragma once

#include "kernels/dispatch.h"
#include "kernels/norm/table.h"

namespace glufuse {

GLUFUSE_DECLARE_KERNELS(NormKernels, norm)

}  // namespace glufuse
