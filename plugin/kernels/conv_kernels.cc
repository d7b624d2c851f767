// Compiled once for each instruction set.
#include "kernels/conv_pixels.h"
#include "kernels/conv_sliding.h"
#include "kernels/conv_windows.h"
#include "kernels/conv_winograd.h"

namespace glufuse {

extern const ConvKernels GLUFUSE_TABLE = {
    CopyPixels,
    FinishPixels,
    ReduceRun<Reduction::kWeighted>,
    SlideFor,
    ReduceRun<Reduction::kMaximum>,
    ReduceRun<Reduction::kAverage>,
    ToPoints,
    ToPixels,
};

}  // namespace glufuse
