// Compiled once for each instruction set.
#include "kernels/conv/pixels.h"
#include "kernels/conv/sliding.h"
#include "kernels/conv/windows.h"
#include "kernels/conv/winograd.h"

namespace glufuse {

extern const ConvKernels GLUFUSE_TABLE = {
    CopyPixels,
    FinishPixels,
    ReduceRun<Reduction::kWeighted>,
    SlideFor,
    ReduceRun<Reduction::kMaximum>,
    ReduceRun<Reduction::kAverage>,
    WinogradInput,
    WinogradOutput,
};

}  // namespace glufuse
