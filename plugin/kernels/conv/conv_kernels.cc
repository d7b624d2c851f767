// Compiled once for each instruction set.
#include "kernels/conv/few_tiles.h"
#include "kernels/conv/line_products.h"
#include "kernels/conv/moments.h"
#include "kernels/conv/pixels.h"
#include "kernels/conv/sliding.h"
#include "kernels/conv/tap_products.h"
#include "kernels/conv/taps.h"
#include "kernels/conv/transpose.h"
#include "kernels/conv/windows.h"
#include "kernels/conv/winograd.h"

namespace glufuse {

extern const ConvKernels GLUFUSE_TABLE(conv) = {
    .copy = CopyPixels,
    .finish = FinishPixels,
    .multiply_gates = MultiplyGates,
    .depthwise = ReduceRun<Reduction::kWeighted>,
    .slide_for = SlideFor,
    .maximum = ReduceRun<Reduction::kMaximum>,
    .average = ReduceRun<Reduction::kAverage>,
    .winograd_input = WinogradInput,
    .winograd_output = WinogradOutput,
    .winograd_line_input = WinogradLineInput,
    .winograd_line_output = WinogradLineOutput,
    .winograd_filters = WinogradFilters,
    .winograd_few_tiles = MultiplyFewTiles,
    .max_few_tiles = kPassTiles,
    .multiply_taps = MultiplyTaps,
    .multiply_line = MultiplyLine,
    .add_moments = AddMoments,
    .scale = ScalePixels,
    .sum_taps = SumTaps,
    .transpose = TransposeMatrix,
};

}  // namespace glufuse
