#include "ops/mlp_block.h"

#include "ops/workspace.h"

namespace glufuse {
namespace {

constexpr size_t kPanelRowBytes = kPanelColumns * sizeof(float);
constexpr size_t kDecodedBytes = kChunkDepth * kPanelRowBytes;
// No instruction set holds more rows in registers.
constexpr size_t kMostTileRows = 12;
// How far ahead of the arithmetic a streamed panel is prefetched, in bytes.
constexpr size_t kStreamDistance = 8192;
// Each parallel step is cut into at least this many tasks, where it has that many panels.
constexpr size_t kTasksPerStep = 32;
// A step with fewer multiply-adds than this stays on the calling thread.
constexpr size_t kLeastParallelWork = 1 << 17;

size_t ChunkBytes(const Mlp& mlp) { return mlp.integer ? sizeof(Int8Chunk) : sizeof(FloatChunk); }

size_t HiddenTile(const Mlp& mlp) { return std::min(mlp.blocking.hidden_tile, mlp.hidden_size); }

size_t WeightBytes(const Matrix& matrix, size_t depth) {
  const size_t weights = depth * kPanelColumns;
  return matrix.block_size ? weights / 2 : weights * SizeOf(matrix.type);
}

Panel PanelOf(const Matrix& matrix, size_t index) {
  if (!matrix.block_size) {
    const size_t bytes = WeightBytes(matrix, RoundUp(matrix.depth, kDepthStep));
    return {matrix.type, Offset(matrix.weights, index * bytes), nullptr, nullptr, 0};
  }
  const size_t blocks = CeilDiv(matrix.depth, matrix.block_size), first = index * kPanelColumns;
  return {matrix.type,
          Offset(matrix.weights, index * WeightBytes(matrix, blocks * matrix.block_size)),
          Offset(matrix.scales, first * blocks * SizeOf(matrix.type)),
          matrix.zero_points ? matrix.zero_points + first * CeilDiv(blocks, 2) : nullptr,
          matrix.block_size};
}

// One block of rows on its way through the MLP.
class RowBlock {
 public:
  RowBlock(Context& context, const Mlp& mlp, size_t rows, bool lone_row, bool zero_points,
           void* shared)
      : context_(context),
        mlp_(mlp),
        floats_(*mlp.set.floats),
        rows_(rows),
        lone_row_(lone_row),
        zero_points_(zero_points),
        streams_(rows <= floats_.tile_rows),
        totals_(static_cast<float*>(shared)),
        input_(totals_ + rows * RoundUp(mlp.output_size, kPanelColumns)),
        hidden_(Chunks(input_, RoundUp(mlp.input_size, kChunkDepth))) {
    const size_t least = MlpWorkerBytes(rows), budget = mlp.blocking.workspace_bytes;
    decoded_bytes_ = streams_ || mlp.integer || budget < least + kDecodedBytes ? 0 : kDecodedBytes;
    most_pairs_ = streams_ ? 1 : (budget - decoded_bytes_) / least;
  }

  // Widens or quantizes the input once, for both projections.
  void LoadInput(Type type, const void* x) const {
    const size_t width = mlp_.input_size, size = SizeOf(type);
    ForEachRange(context_, rows_, Grain(rows_, width, 1), [&](size_t begin, size_t end) {
      for (size_t k = 0; k < width; k += kChunkDepth) {
        const size_t count = std::min(kChunkDepth, width - k), padded = RoundUp(count, kGroupDepth);
        for (size_t row = begin; row < end; ++row) {
          FloatChunk staged;
          void* chunk = Offset(Chunks(input_, k), row * ChunkBytes(mlp_));
          float* values = mlp_.integer ? staged.values : static_cast<float*>(chunk);
          floats_.widen(type, Offset(x, (row * width + k) * size), values, count);
          std::fill(values + count, values + padded, 0.0f);
          for (size_t group = 0; mlp_.integer && group < padded / kGroupDepth; ++group) {
            mlp_.set.integers->quantize(values + group * kGroupDepth, 0, 1,
                                        static_cast<Int8Chunk*>(chunk), group, zero_points_);
          }
        }
      }
    });
  }

  // Computes `count` hidden units from `first` on. Tasks divide the units among them.
  void ComputeHidden(const Matrix& matrix, size_t first, size_t count) const {
    const size_t pairs = CeilDiv(count, kPanelColumns), first_pair = first / kPanelColumns;
    const size_t work = 2 * count * mlp_.input_size;
    ForEachGroup(pairs, most_pairs_, work, [&](size_t begin, size_t end) {
      const size_t sum_bytes = (end - begin) * MlpWorkerBytes(rows_);
      // A streamed pair is two register tiles: not worth a trip to the allocator.
      alignas(64) float spilled[2 * kMostTileRows * kPanelColumns];
      const Scratch scratch(context_, streams_ ? 0 : sum_bytes + decoded_bytes_);
      float* sums = streams_ ? spilled : scratch.floats();
      float* decoded = decoded_bytes_ ? sums + sum_bytes / sizeof(float) : nullptr;
      Multiply(matrix, 2 * (first_pair + begin), 2 * (first_pair + end), 0, mlp_.input_size, input_,
               sums, decoded);
      for (size_t pair = begin; pair < end; ++pair, sums += 2 * rows_ * kPanelColumns) {
        const size_t unit = pair * kPanelColumns;
        Activate(sums, matrix.bias + 2 * (first + unit), unit,
                 std::min(kPanelColumns, count - unit));
      }
    });
  }

  // Adds those hidden units' share to the totals. Tasks divide the output's columns, so no sum
  // is split between threads. After the last tile, writes the output.
  void ProjectDown(const Matrix& matrix, size_t first, size_t count, Type type, void* y) const {
    const size_t width = mlp_.output_size, panels = CeilDiv(width, kPanelColumns);
    ForEachGroup(
        panels, streams_ ? 1 : 2 * most_pairs_, count * width, [&](size_t begin, size_t end) {
          const Scratch decoded(context_, decoded_bytes_);
          Multiply(matrix, begin, end, first, count, hidden_,
                   totals_ + begin * rows_ * kPanelColumns, decoded.floats());
          for (size_t panel = begin; panel < end && first + count == mlp_.hidden_size; ++panel) {
            const size_t column = panel * kPanelColumns;
            floats_.finish(totals_ + column * rows_, {mlp_.output_scale, matrix.bias + column},
                           rows_, std::min(kPanelColumns, width - column), type,
                           Offset(y, column * SizeOf(type)), width);
          }
        });
  }

 private:
  // The rows of the chunk that holds depth `k`.
  void* Chunks(void* rows, size_t k) const {
    return Offset(rows, k / kChunkDepth * rows_ * ChunkBytes(mlp_));
  }

  template <class Body>
  void ForEachGroup(size_t items, size_t most, size_t weights, Body body) const {
    const size_t group = std::clamp<size_t>(items / kTasksPerStep, 1, most);
    if (weights * rows_ >= kLeastParallelWork) return ForEachRange(context_, items, group, body);
    for (size_t begin = 0; begin < items; begin += group)
      body(begin, std::min(items, begin + group));
  }

  // Few rows stream each panel from end to end. Many rows take one chunk through all the panels
  // before the next, so that the chunk's rows stay in the cache.
  void Multiply(const Matrix& matrix, size_t first_panel, size_t end_panel, size_t begin,
                size_t depth, void* rows, float* sums, float* decoded) const {
    depth = RoundUp(depth, kDepthStep);
    const size_t step = streams_ ? depth : kChunkDepth;
    const auto address = [&](size_t panel, size_t k) {
      const Panel first = PanelOf(matrix, 0), second = PanelOf(matrix, 1);
      const auto base = reinterpret_cast<uintptr_t>(first.weights);
      return base + panel * (reinterpret_cast<uintptr_t>(second.weights) - base) +
             WeightBytes(matrix, begin + k);
    };
    for (size_t k = 0; k < depth; k += step) {
      for (size_t panel = first_panel; panel < end_panel; ++panel) {
        const uintptr_t next_read = streams_                ? address(panel, k) + kStreamDistance
                                    : panel + 1 < end_panel ? address(panel + 1, k)
                                    : k + step < depth      ? address(first_panel, k + step)
                                                            : address(end_panel, 0);
        const Product product{PanelOf(matrix, panel),
                              begin + k,
                              std::min(step, depth - k),
                              Chunks(rows, k),
                              rows_,
                              lone_row_,
                              sums + (panel - first_panel) * rows_ * kPanelColumns,
                              begin + k > 0,
                              decoded,
                              next_read};
        (mlp_.integer ? mlp_.set.integers->multiply : floats_.multiply)(product);
      }
    }
  }

  // The epilogue of one pair of panels: `count` hidden units, from `unit` on within the tile.
  void Activate(float* sums, const float* bias, size_t unit, size_t count) const {
    void* chunks = Chunks(hidden_, unit);
    float* out = mlp_.integer ? sums : static_cast<float*>(chunks) + unit % kChunkDepth;
    const size_t stride = mlp_.integer ? kPanelColumns : kChunkDepth;
    floats_.activate(mlp_.activation, sums, {mlp_.gate_scale, bias}, sums + rows_ * kPanelColumns,
                     {mlp_.value_scale, bias + kPanelColumns}, rows_, out, stride);
    // An infinite input would turn the padding's zero weights into NaN.
    for (size_t row = 0; row < rows_ && count < kPanelColumns; ++row) {
      std::fill(out + row * stride + count, out + row * stride + kPanelColumns, 0.0f);
    }
    if (!mlp_.integer) return;
    mlp_.set.integers->quantize(out, stride, rows_, static_cast<Int8Chunk*>(chunks),
                                unit % kChunkDepth / kGroupDepth, zero_points_);
  }

  Context& context_;
  const Mlp& mlp_;
  const FloatKernels& floats_;
  const size_t rows_;
  const bool lone_row_, zero_points_, streams_;
  float* const totals_;  // [panel][row][column]
  void* const input_;
  void* const hidden_;
  size_t decoded_bytes_, most_pairs_;
};

}  // namespace

size_t MlpWorkerBytes(size_t rows) { return 2 * rows * kPanelRowBytes; }

size_t MlpSharedBytes(const Mlp& mlp, size_t rows) {
  const size_t chunks =
      CeilDiv(mlp.input_size, kChunkDepth) + CeilDiv(HiddenTile(mlp), kChunkDepth);
  return rows *
         (chunks * ChunkBytes(mlp) + CeilDiv(mlp.output_size, kPanelColumns) * kPanelRowBytes);
}

void RunMlp(Context& context, const Mlp& mlp, const Matrix& gate_value, const Matrix& down,
            Type type, const void* x, void* y, size_t rows) {
  if (rows == 0) return;
  // Equal blocks: a short last one would read all the weights for little work.
  const size_t block_rows = CeilDiv(rows, CeilDiv(rows, mlp.blocking.row_block));
  const Scratch shared(context, MlpSharedBytes(mlp, block_rows));
  for (size_t row = 0; row < rows; row += block_rows) {
    const RowBlock block(context, mlp, std::min(block_rows, rows - row), rows == 1,
                         down.zero_points != nullptr, shared.floats());
    block.LoadInput(type, Offset(x, row * mlp.input_size * SizeOf(type)));
    for (size_t first = 0; first < mlp.hidden_size; first += HiddenTile(mlp)) {
      const size_t count = std::min(HiddenTile(mlp), mlp.hidden_size - first);
      block.ComputeHidden(gate_value, first, count);
      block.ProjectDown(down, first, count, type, Offset(y, row * mlp.output_size * SizeOf(type)));
    }
  }
}

}  // namespace glufuse
