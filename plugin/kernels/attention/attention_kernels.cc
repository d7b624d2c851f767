// Compiled once for each instruction set.
#include "kernels/attention/masks.h"
#include "kernels/attention/rows.h"
#include "kernels/attention/scores.h"
#include "kernels/attention/softmax.h"
#include "kernels/attention/values.h"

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
