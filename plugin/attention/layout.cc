#include "attention/layout.h"

#include "kernels/gemm/table.h"

namespace glufuse {

Layout LayoutFor(const AttentionKernels& kernels, const AttentionProblem& problem, size_t group) {
  const size_t rows = group * problem.result.positions, keys = problem.visibility.keys;
  if (rows <= kernels.max_few_rows) return Layout::kFewQueries;
  const HeadsView& query = problem.query;
  const bool are_rows = group == 1 && IsInPlace(query) && problem.query_transform.is_identity() &&
                        query.head_dim % kKStep == 0 && query.head_dim >= 2 * kPanelColumns &&
                        !problem.visibility.is_causal;
  // Transposing a query costs about as much as its products with this many keys.
  const size_t transposing = kernels.lanes * 3 / 8;
  const bool pays =
      keys <= kKeyTile && RoundUp(keys, kernels.lanes) <= keys + transposing && rows >= 2 * keys;
  // The packed keys take the scratch that other keys and values would be copied to.
  const bool has_room = IsInPlace(problem.key) && IsInPlace(problem.value) &&
                        !problem.result.channel_stride &&
                        problem.value.head_dim >= kernels.min_row_major_head_dim;
  return keys && are_rows && pays && has_room ? Layout::kFewKeys : Layout::kManyQueries;
}

// Transposed sums waste the SIMD lanes that no query fills. Row-major sums waste the lanes that no
// value fills, and in a narrow tile each of their FMAs waits for a load.
bool PrefersTransposedSums(const AttentionKernels& kernels, size_t rows, size_t head_dim) {
  if (head_dim % kernels.lanes) return true;
  const size_t empty_lanes = RoundUp(rows, kernels.lanes) - rows;
  return head_dim < kernels.min_row_major_head_dim && 4 * empty_lanes < rows;
}

}  // namespace glufuse
