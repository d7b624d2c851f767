// Compiled once for each instruction set.
#include "kernels/attention/masks.h"
#include "kernels/attention/rows.h"
#include "kernels/attention/scores.h"
#include "kernels/attention/softmax.h"
#include "kernels/attention/values.h"

namespace glufuse {

extern const AttentionKernels GLUFUSE_TABLE = {
    kLanes,          kMaxFewRows,    kValueVectors * kLanes,
    CopyRows,        TransposeRows,  Score,
    Softcap,         Mask,           ApplyWindows,
    Softmax,         MultiplyValues, MultiplyValuesTransposed,
    UntransposeSums, StoreRows,      RangeOf,
    Largest,
};

}  // namespace glufuse
