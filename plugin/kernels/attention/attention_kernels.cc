// Compiled once for each instruction set.
#include "kernels/attention/masks.h"
#include "kernels/attention/rows.h"
#include "kernels/attention/scores.h"
#include "kernels/attention/softmax.h"
#include "kernels/attention/values.h"

namespace glufuse {

extern const AttentionKernels GLUFUSE_TABLE(attention) = {
    .lanes = kLanes,
    .max_few_rows = kMaxFewRows,
    .min_row_major_head_dim = kValueVectors * kLanes,
    .copy = CopyRows,
    .transpose = TransposeRows,
    .score = Score,
    .softcap = Softcap,
    .mask = Mask,
    .apply_windows = ApplyWindows,
    .softmax = Softmax,
    .multiply_values = MultiplyValues,
    .multiply_values_transposed = MultiplyValuesTransposed,
    .scale_transposed = ScaleTransposed,
    .untranspose = UntransposeSums,
    .store = StoreRows,
    .range = RangeOf,
    .largest = Largest,
};

}  // namespace glufuse
