// Compiled once for each instruction set.
#include "kernels/attention_masks.h"
#include "kernels/attention_products.h"
#include "kernels/attention_rows.h"
#include "kernels/attention_softmax.h"

namespace glufuse {

extern const AttentionKernels GLUFUSE_TABLE = {
    kLanes, kMostFewRows, CopyRows, TransposeRows, Score,   Cap,
    Mask,   Confine,      Soften,   Weigh,         RangeOf, Largest,
};

}  // namespace glufuse
