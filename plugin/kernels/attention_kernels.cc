// Compiled once for each instruction set.
#include "kernels/attention_masks.h"
#include "kernels/attention_rows.h"
#include "kernels/attention_scores.h"
#include "kernels/attention_softmax.h"
#include "kernels/attention_values.h"

namespace glufuse {

extern const AttentionKernels GLUFUSE_TABLE = {
    kLanes,
    kMostFewRows,
    kValueVectors * kLanes,
    CopyRows,
    TransposeRows,
    Score,
    Cap,
    Mask,
    Confine,
    Soften,
    Weigh,
    WeighTransposed,
    UntransposeSums,
    StoreRows,
    RangeOf,
    Largest,
};

}  // namespace glufuse
