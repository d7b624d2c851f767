#include "ops/mlp_block.h"

#include "ops/workspace.h"

namespace glufuse {
namespace {

constexpr size_t kPanelRowBytes = kPanelColumns * sizeof(float);
constexpr size_t kDecodedBytes = kChunkDepth * kPanelRowBytes;
// No instruction set holds more rows in registers.
constexpr size_t kMostTileRows = 12;
// How far ahead a streamed panel is prefetched, in bytes. Nearer, it fights the hardware's own.
constexpr size_t kStreamDistance = 8192;
// Each parallel step is cut into at least this many tasks, where it has that many panels.
constexpr size_t kTasksPerStep = 32;
// A step with fewer multiply-adds than this stays on the calling thread.
constexpr size_t kLeastParallelWork = 1 << 17;

size_t ChunkBytes(const Mlp& mlp) { return mlp.integer ? sizeof(Int8Chunk) : sizeof(FloatChunk); }

size_t HiddenTile(const Mlp& mlp) { return std::min(mlp.blocking.hidden_tile, mlp.hidden_size); }

bool HasOneTile(const Mlp& mlp) { return HiddenTile(mlp) == mlp.hidden_size; }

// Of one panel, down to this depth.
size_t WeightBytes(const Matrix& matrix, size_t depth) {
  const size_t weights = depth * kPanelColumns;
  return matrix.block_size ? weights / 2 : weights * SizeOf(matrix.type);
}

size_t PanelBytes(const Matrix& matrix) {
  return WeightBytes(matrix, RoundUp(matrix.depth, std::max(matrix.block_size, kDepthStep)));
}

Panel PanelOf(const Matrix& matrix, size_t index) {
  Panel panel{matrix.type, Offset(matrix.weights, index * PanelBytes(matrix)), nullptr, nullptr,
              matrix.block_size};
  if (!matrix.block_size) return panel;
  const size_t blocks = CeilDiv(matrix.depth, matrix.block_size), column = index * kPanelColumns;
  panel.scales = Offset(matrix.scales, column * blocks * SizeOf(matrix.type));
  if (matrix.zero_points) panel.zero_points = matrix.zero_points + column * CeilDiv(blocks, 2);
  return panel;
}

// The part of each row that a panel's epilogue will write.
struct Destination {
  void* first_row;
  size_t bytes, stride;

  // Another core often holds these lines, and stores would wait for them one after another.
  void Claim(size_t begin, size_t end) const {
    for (size_t row = begin; row < end; ++row) {
      for (size_t i = 0; i < bytes; i += 64)
        __builtin_prefetch(Offset(first_row, row * stride + i), 1);
    }
  }
};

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
        input_(shared),
        hidden_(Chunks(input_, RoundUp(mlp.input_size, kChunkDepth))),
        totals_(static_cast<float*>(Chunks(hidden_, RoundUp(HiddenTile(mlp), kChunkDepth)))),
        decodes_(!streams_ && !mlp.integer &&
                 mlp.blocking.workspace_bytes >= MlpWorkerBytes(rows) + kDecodedBytes),
        most_panels_(streams_ ? 2
                              : 2 * ((mlp.blocking.workspace_bytes - decodes_ * kDecodedBytes) /
                                     MlpWorkerBytes(rows))),
        pairs_per_task_(GroupSize(CeilDiv(HiddenTile(mlp), kPanelColumns), most_panels_ / 2)),
        panels_per_task_(GroupSize(CeilDiv(mlp.output_size, kPanelColumns), most_panels_)),
        workers_(context,
                 decodes_ * kDecodedBytes +
                     std::max(2 * pairs_per_task_, panels_per_task_) * rows * kPanelRowBytes) {}

  // Widens or quantizes the input once, for both projections.
  void LoadInput(Type type, const void* x) const {
    const size_t width = mlp_.input_size, size = SizeOf(type);
    const size_t grain = Grain(rows_, CeilDiv(width, kAdditionsPerElement), 1);
    ForEachRange(context_, rows_, grain, [&](size_t begin, size_t end) {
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
  void ComputeHidden(const Matrix& matrix, size_t first, size_t count) {
    const size_t pairs = CeilDiv(count, kPanelColumns), first_panel = 2 * first / kPanelColumns;
    const size_t weights = 2 * count * mlp_.input_size;
    ForEachTask(pairs, pairs_per_task_, weights, [&](size_t begin, size_t end, Worker worker) {
      const auto destination = [&](size_t panel) {
        const size_t unit = (panel - first_panel) / 2 * kPanelColumns, bytes = ChunkBytes(mlp_);
        const size_t size = mlp_.integer ? 1 : sizeof(float);
        return Destination{Offset(Chunks(hidden_, unit), unit % kChunkDepth * size),
                           panel % 2 * kPanelColumns * size, bytes};
      };
      Multiply(matrix, first_panel + 2 * begin, first_panel + 2 * end, 0, mlp_.input_size, input_,
               worker, destination);
      for (size_t pair = begin; pair < end; ++pair) {
        const size_t unit = pair * kPanelColumns;
        Activate(SumsOf(worker.sums, 2 * (pair - begin)), matrix.bias + 2 * (first + unit), unit,
                 std::min(kPanelColumns, count - unit));
      }
    });
  }

  // Adds those hidden units' share to the totals. Tasks divide the output's columns, so no sum
  // is split between threads. After the last tile, writes the output.
  void ProjectDown(const Matrix& matrix, size_t first, size_t count, Type type, void* y) {
    const size_t width = mlp_.output_size, size = SizeOf(type);
    const bool is_last = first + count == mlp_.hidden_size;
    const auto columns = [&](size_t panel) {
      return std::min(kPanelColumns, width - panel * kPanelColumns);
    };
    const auto destination = [&](size_t panel) {
      return Destination{Offset(y, panel * kPanelColumns * size), is_last * columns(panel) * size,
                         width * size};
    };
    const size_t panels = CeilDiv(width, kPanelColumns);
    ForEachTask(panels, panels_per_task_, count * width,
                [&](size_t begin, size_t end, Worker worker) {
                  if (!HasOneTile(mlp_)) worker.sums = SumsOf(totals_, begin);
                  Multiply(matrix, begin, end, first, count, hidden_, worker, destination);
                  for (size_t panel = begin; is_last && panel < end; ++panel) {
                    floats_.finish(SumsOf(worker.sums, panel - begin),
                                   {mlp_.output_scale, matrix.bias + panel * kPanelColumns}, rows_,
                                   columns(panel), type, destination(panel).first_row, width);
                  }
                });
  }

 private:
  struct Worker {
    float* sums;  // [panel][row][column]
    float* decoded;
  };

  static size_t GroupSize(size_t items, size_t most) {
    return std::clamp<size_t>(items / kTasksPerStep, 1, most);
  }

  // The rows of the chunk that holds depth `k`.
  void* Chunks(void* rows, size_t k) const {
    return Offset(rows, k / kChunkDepth * rows_ * ChunkBytes(mlp_));
  }

  float* SumsOf(float* sums, size_t panel) const { return sums + panel * rows_ * kPanelColumns; }

  template <class Body>
  void ForEachTask(size_t items, size_t group, size_t weights, Body body) {
    const auto task = [&](size_t begin, size_t end) {
      // Streamed sums are two register tiles: not worth a trip to the allocator.
      alignas(64) float spilled[2 * kMostTileRows * kPanelColumns];
      if (streams_) return body(begin, end, Worker{spilled, nullptr});
      float* scratch = workers_.Mine();
      body(begin, end,
           decodes_ ? Worker{scratch + kDecodedBytes / sizeof(float), scratch}
                    : Worker{scratch, nullptr});
    };
    if (weights * rows_ >= kLeastParallelWork) return ForEachRange(context_, items, group, task);
    for (size_t begin = 0; begin < items; begin += group)
      task(begin, std::min(items, begin + group));
  }

  // Few rows stream each panel from end to end. Many rows take one chunk through all the panels
  // before the next, so that the chunk's rows stay in the cache.
  template <class DestinationOf>
  void Multiply(const Matrix& matrix, size_t first_panel, size_t end_panel, size_t begin,
                size_t depth, void* rows, Worker worker, DestinationOf destination) const {
    depth = RoundUp(depth, kDepthStep);
    const size_t step = streams_ ? depth : kChunkDepth;
    const auto address = [&](size_t panel, size_t k) {
      return reinterpret_cast<uintptr_t>(matrix.weights) + panel * PanelBytes(matrix) +
             WeightBytes(matrix, begin + k);
    };
    for (size_t k = 0; k < depth; k += step) {
      const size_t next_k = std::min(k + step, depth);
      for (size_t panel = first_panel; panel < end_panel; ++panel) {
        destination(panel).Claim(rows_ * k / depth, rows_ * next_k / depth);
        const uintptr_t next_read = streams_                ? address(panel, k) + kStreamDistance
                                    : panel + 1 < end_panel ? address(panel + 1, k)
                                    : next_k < depth        ? address(first_panel, next_k)
                                                            : address(end_panel, 0);
        const Product product{PanelOf(matrix, panel),
                              begin + k,
                              next_k - k,
                              Chunks(rows, k),
                              rows_,
                              lone_row_,
                              SumsOf(worker.sums, panel - first_panel),
                              begin + k > 0,
                              worker.decoded,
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
    floats_.activate(mlp_.activation, sums, {mlp_.gate_scale, bias}, SumsOf(sums, 1),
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
  void* const input_;
  void* const hidden_;
  float* const totals_;  // carries the output's sums from one hidden tile to the next
  const bool decodes_;
  const size_t most_panels_, pairs_per_task_, panels_per_task_;
  WorkerScratch workers_;
};

}  // namespace

size_t MlpWorkerBytes(size_t rows) { return 2 * rows * kPanelRowBytes; }

size_t MlpSharedBytes(const Mlp& mlp, size_t rows) {
  const size_t chunks =
      CeilDiv(mlp.input_size, kChunkDepth) + CeilDiv(HiddenTile(mlp), kChunkDepth);
  const size_t panels = HasOneTile(mlp) ? 0 : CeilDiv(mlp.output_size, kPanelColumns);
  return rows * (chunks * ChunkBytes(mlp) + panels * kPanelRowBytes);
}

void RunMlp(Context& context, const Mlp& mlp, const Matrix& gate_value, const Matrix& down,
            Type type, const void* x, void* y, size_t rows) {
  if (rows == 0) return;
  // Equal blocks: a short last one would read all the weights for little work.
  const size_t block_rows = CeilDiv(rows, CeilDiv(rows, mlp.blocking.row_block));
  const Scratch shared(context, MlpSharedBytes(mlp, block_rows));
  for (size_t row = 0; row < rows; row += block_rows) {
    RowBlock block(context, mlp, std::min(block_rows, rows - row), rows == 1,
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
