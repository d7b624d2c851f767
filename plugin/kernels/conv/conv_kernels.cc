// Compiled once for each instruction set.
#include "kernels/conv/pixels.h"
#include "kernels/conv/sliding.h"
#include "kernels/conv/taps.h"
#include "kernels/conv/windows.h"
#include "kernels/conv/winograd.h"

namespace glufuse {

extern const ConvKernels GLUFUSE_TABLE(conv) = {
    .copy = CopyPixels,
    .finish = FinishPixels,
    .depthwise = ReduceRun<Reduction::kWeighted>,
    .slide_for = SlideFor,
    .maximum = ReduceRun<Reduction::kMaximum>,
    .average = ReduceRun<Reduction::kAverage>,
    .winograd_input = WinogradInput,
    .winograd_output = WinogradOutput,
    .sum_taps = SumTaps,
};

}  // namespace glufuse
