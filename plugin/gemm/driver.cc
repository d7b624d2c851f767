#include "gemm/driver.h"

namespace glufuse {
namespace {

constexpr size_t kDecodedChunkBytes = kChunkDepth * kPanelRowBytes;
// A group's rows stay in the L2 cache at this depth.
constexpr size_t kMostSlabChunks = 6;
// How far ahead a streamed panel is prefetched, in bytes. Nearer, it fights the hardware's own,
// but for pairs of integers in wide vectors, which were measured to stream a tenth faster so.
constexpr size_t kStreamDistance = 8192, kWidePairStreamDistance = 3072;
// A parallel step has at least this many tasks where its rows and panels allow, and aims for twice
// that.
constexpr size_t kLeastTasks = 16, kTasksPerStep = 2 * kLeastTasks;
constexpr size_t kLeastTaskWeights = 1 << 16;
// Enough to pay for reading the weights. More would only leave the L2 cache less room.
constexpr size_t kMostGroupRows = 132;
constexpr size_t kMostTaskPanels = 8;
// Fewer rows than this take as long: they wait for the weights.
constexpr size_t kRowsOfOneRead = 4;
// Weights of this size stay in a core's cache, so a few rows at a time can take all their steps.
constexpr size_t kCachedWeightBytes = 256 << 10;
constexpr size_t kMostTaskTiles = 4;
// Up to this depth a tile is over too soon to pay for an epilogue of its own.
constexpr size_t kShallowDepth = 64, kFewTaskRows = kMostTaskTiles * kMostTileRows;

}  // namespace

// A group of rows, times a range of one job's panels.
struct Block::Task {
  const Rows& input;
  size_t depth;
  size_t row, rows;
  size_t first_panel, end_panel;
  bool streams;
};

float* Block::Take(size_t row_bytes) {
  float* taken = static_cast<float*>(Offset(memory_->floats(), taken_bytes_));
  taken_bytes_ += rows_ * row_bytes;
  return taken;
}

Rows Block::Read(const Source& source, size_t columns) {
  const bool rereads = columns > kPanelColumns && rows_ > kRowsOfOneRead;
  if (const std::optional<Rows> own = Rows::InPlace(method_, source, first_row_, rereads))
    return *own;
  const Rows rows = TakeRows(source.depth);
  const size_t cost = method_.rows == RowLayout::kFloat ? CeilDiv(source.depth, 2) : source.depth;
  ForEachRows(cost, [&](size_t begin, size_t end) { rows.Load(source, first_row_, begin, end); });
  return rows;
}

void Block::Complete(const Rows& rows, size_t depth) const {
  if (method_.rows != RowLayout::kInt16) return;
  ForEachRows(depth, [&](size_t begin, size_t end) { rows.Round(depth, begin, end); });
}

void Block::Multiply(const Rows& rows, size_t depth, const Job* jobs, size_t count) const {
  size_t panels = 0;
  for (size_t i = 0; i < count; ++i) panels += jobs[i].panels;
  const size_t tile_rows = method_.set.floats->tile_rows, matrices = jobs[0].count;
  const size_t weights = matrices * panels * kPanelColumns * depth;
  const bool is_parallel =
      workers_ && weights * std::max(rows_, kRowsOfOneRead) >= kLeastParallelWork;

  // A narrow output has few panels, so its rows are divided further.
  size_t group_rows = CeilDiv(rows_, CeilDiv(rows_, kMostGroupRows));
  if (is_parallel && CeilDiv(rows_, group_rows) * panels < kLeastTasks) {
    const size_t least = CeilDiv(kLeastTasks, panels);
    group_rows = CeilDiv(rows_, least);
    if (CeilDiv(rows_, group_rows) < least) --group_rows;
    group_rows = std::max(group_rows / tile_rows * tile_rows, std::min(tile_rows, rows_));
  }
  const size_t groups = CeilDiv(rows_, group_rows);
  const bool streams = group_rows <= tile_rows;
  size_t task_panels = is_parallel ? CeilDiv(groups * panels, kMostTasks) : panels;
  if (streams) {
    // Each task should outlast its dispatch, as long as enough are left.
    const size_t worthwhile = CeilDiv(kLeastTaskWeights * panels, weights);
    task_panels = std::max(task_panels, std::min(worthwhile, groups * panels / kLeastTasks));
  } else {
    const size_t panel_bytes = matrices * group_rows * kPanelRowBytes;
    const size_t fitting = std::min(scratch_bytes_ - std::min(scratch_bytes_, kDecodedChunkBytes),
                                    kMostTaskPanels * group_rows * kPanelRowBytes) /
                           panel_bytes;
    const size_t wanted = is_parallel ? groups * panels / kTasksPerStep : panels;
    task_panels = std::max<size_t>(std::min(wanted, fitting), 1);
  }
  const size_t ranges = CeilDiv(panels, task_panels);

  // Neighbouring tasks share their rows, so that a thread meets those that it wrote.
  const auto run = [&](size_t index) {
    const size_t row = index / ranges * group_rows, begin = index % ranges * task_panels;
    for (size_t i = 0, start = 0; i < count; start += jobs[i++].panels) {
      const Job& job = jobs[i];
      const size_t from = std::max(begin, start);
      const size_t to = std::min(begin + task_panels, start + job.panels);
      if (from >= to) continue;
      const Task task{rows,
                      RoundUp(depth, method_.DepthStep()),
                      row,
                      std::min(group_rows, rows_ - row),
                      job.first_panel + from - start,
                      job.first_panel + to - start,
                      streams};
      if (streams) {
        Stream(task, job);
      } else if (workers_) {
        workers_->With([&](float* scratch) { MultiplyBySlabs(task, job, scratch); });
      } else {
        MultiplyBySlabs(task, job, own_scratch_);
      }
    }
  };
  if (is_parallel && groups * ranges > 1) return context_.ParallelFor(groups * ranges, run);
  for (size_t index = 0; index < groups * ranges; ++index) run(index);
}

// One register tile of rows reads each panel from end to end.
void Block::Stream(const Task& task, const Job& job) const {
  alignas(kCacheLine) float own[kMostMatrices * kMostTileRows * kPanelColumns];
  const bool is_wide = method_.set.floats->lanes * sizeof(float) == kCacheLine;
  const size_t distance =
      is_wide && method_.rows == RowLayout::kInt16 ? kWidePairStreamDistance : kStreamDistance;
  for (size_t panel = task.first_panel; panel < task.end_panel; ++panel) {
    float* sums = job.totals ? job.totals + (panel * rows_ + task.row) * kPanelColumns : own;
    for (size_t i = 0; i < job.count; ++i) {
      MultiplyPanel(task, job, i, panel, 0, task.depth, sums, nullptr,
                    job.matrices[i].AddressOf(panel, job.first_depth) + distance);
    }
  }
}

// More rows take a slab of a few chunks through all the panels before the next, so that it stays in
// the cache.
void Block::MultiplyBySlabs(const Task& task, const Job& job, float* scratch) const {
  const size_t panel_floats = job.count * task.rows * kPanelColumns;
  const size_t all_floats = (task.end_panel - task.first_panel) * panel_floats;
  const size_t room = (scratch_bytes_ - all_floats * sizeof(float)) / kDecodedChunkBytes;
  float* decoded = room ? scratch + all_floats : nullptr;
  const size_t chunks = CeilDiv(task.depth, kChunkDepth);
  const size_t slabs = CeilDiv(chunks, std::clamp<size_t>(room, 1, kMostSlabChunks));
  const size_t slab = CeilDiv(chunks, slabs) * kChunkDepth;
  const auto sums_of = [&](size_t panel) {
    if (job.totals) return job.totals + (panel * rows_ + task.row) * kPanelColumns;
    return scratch + (panel - task.first_panel) * panel_floats;
  };
  for (size_t k = 0; k < task.depth; k += slab) {
    const size_t next_k = std::min(k + slab, task.depth);
    const auto next_read = [&](size_t panel, size_t i) {
      if (i + 1 < job.count) return job.matrices[i + 1].AddressOf(panel, job.first_depth + k);
      const Matrix& first = job.matrices[0];
      if (panel + 1 < task.end_panel) return first.AddressOf(panel + 1, job.first_depth + k);
      if (next_k < task.depth) return first.AddressOf(task.first_panel, job.first_depth + next_k);
      return first.AddressOf(task.end_panel, job.first_depth);
    };
    for (size_t panel = task.first_panel; panel < task.end_panel; ++panel) {
      for (size_t i = 0; i < job.count; ++i) {
        MultiplyPanel(task, job, i, panel, k, next_k - k, sums_of(panel), decoded,
                      next_read(panel, i));
      }
    }
  }
}

// `sums` are the first matrix's, and the second's follow. The last product runs the epilogue.
void Block::MultiplyPanel(const Task& task, const Job& job, size_t matrix, size_t panel, size_t k,
                          size_t depth, float* sums, float* decoded, uintptr_t next_read) const {
  float* own = sums + matrix * task.rows * kPanelColumns;
  const auto finish = [&](size_t row, size_t rows) {
    const size_t skipped = row * kPanelColumns, next = row + rows;
    if (next < task.rows)
      job.epilogue->Claim({panel, task.row + next, std::min(rows, task.rows - next)});
    job.epilogue->Finish({panel, task.row + row, rows}, sums + skipped,
                         matrix ? own + skipped : nullptr);
  };
  Completion completion = {};
  const bool is_last = job.epilogue && matrix + 1 == job.count && k + depth == task.depth;
  const Destination destination =
      is_last ? job.epilogue->Direct({panel, task.row, task.rows}) : Destination{};
  const bool finishes = is_last && !destination.out;
  const bool finishes_at_once =
      finishes && task.depth <= kShallowDepth && task.rows <= kFewTaskRows;
  if (finishes_at_once) {
    job.epilogue->Claim({panel, task.row, task.rows});
  } else if (finishes) {
    job.epilogue->Claim({panel, task.row, std::min(task.rows, kMostTileRows)});
    completion.context = &finish;
    completion.call = [](const void* body, size_t row, size_t rows) {
      (*static_cast<decltype(&finish)>(body))(row, rows);
    };
  }
  const size_t begin = job.first_depth + k;
  const Matrix& weights = job.matrices[matrix];
  weights.multiply({weights.PanelAt(panel), weights.Columns(panel), begin, depth,
                    task.input.At(k, task.row), task.rows, task.input.row_stride(),
                    task.input.chunk_stride(), lone_row_, own, begin > 0, decoded, next_read,
                    task.streams, destination, completion});
  if (finishes_at_once) finish(0, task.rows);
}

size_t Driver::ScratchBytes(size_t rows) const {
  const size_t chunks = std::min(CeilDiv(demand_.depth, kChunkDepth), kMostSlabChunks);
  return chunks * kDecodedChunkBytes +
         kMostTaskPanels * std::min(rows, kMostGroupRows) * kPanelRowBytes;
}

size_t Driver::AllowedScratchBytes(size_t rows) const {
  return std::min(ScratchBytes(rows), limits_.worker_bytes / kCacheLine * kCacheLine);
}

// Zero unless each task should take a few rows through all the steps, with no waiting between.
size_t Driver::RowsOfATask() const {
  const size_t tile_rows = method_.set.floats->tile_rows;
  const size_t tiles = demand_.rows / tile_rows / kLeastTasks;
  if (demand_.weight_bytes > kCachedWeightBytes || tiles == 0) return 0;
  for (size_t rows = std::clamp<size_t>(tiles / 2, 1, kMostTaskTiles) * tile_rows; rows > 0;
       rows -= tile_rows) {
    const size_t bytes = RoundUp(rows * demand_.row_bytes, kCacheLine) + ScratchBytes(rows);
    if (rows <= limits_.rows && bytes <= limits_.worker_bytes) return rows;
  }
  return 0;
}

Block Driver::BlockOf(size_t first_row, size_t most_rows, Scratch& memory) const {
  Block block(context_, method_);
  block.first_row_ = first_row;
  block.rows_ = std::min(most_rows, demand_.rows - first_row);
  block.lone_row_ = demand_.rows == 1;
  block.memory_ = &memory;
  block.scratch_bytes_ = AllowedScratchBytes(most_rows);
  return block;
}

void Driver::ForEachBlock(const std::function<void(Block&)>& body) const {
  if (demand_.rows == 0) return;
  if (const size_t rows = RowsOfATask()) {
    const size_t memory_bytes = RoundUp(rows * demand_.row_bytes, kCacheLine);
    WorkerScratch workers(context_, memory_bytes + ScratchBytes(rows));
    const bool is_parallel = demand_.weights * demand_.rows >= kLeastParallelWork;
    const size_t grain = RoundUp(CeilDiv(demand_.rows, is_parallel ? kMostTasks : 1), rows);
    ForEachRange(context_, demand_.rows, grain, [&](size_t begin, size_t end) {
      workers.With([&](float* memory) {
        Scratch own(context_, memory);
        for (size_t row = begin; row < end; row += rows) {
          Block block = BlockOf(row, rows, own);
          block.own_scratch_ = memory + memory_bytes / sizeof(float);
          body(block);
        }
      });
    });
    return;
  }
  // Equal blocks: a short last one would read all the weights for little work.
  const size_t rows = CeilDiv(demand_.rows, CeilDiv(demand_.rows, limits_.rows));
  Scratch shared(context_, rows * demand_.row_bytes);
  WorkerScratch workers(context_, AllowedScratchBytes(rows));
  for (size_t row = 0; row < demand_.rows; row += rows) {
    Block block = BlockOf(row, rows, shared);
    block.workers_ = &workers;
    body(block);
  }
}

}  // namespace glufuse
