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
// that. It has fewer if each would have under kLeastTaskWork multiply-adds.
constexpr size_t kLeastTasks = 16, kTasksPerStep = 2 * kLeastTasks;
constexpr size_t kLeastTaskWork = 1 << 17, kLeastTaskWeights = 1 << 16;
// Enough to pay for reading the weights. More would only leave the L2 cache less room.
constexpr size_t kMostGroupRows = 132;
constexpr size_t kMostTaskPanels = 8;
// Fewer rows than this take as long: they wait for the weights.
constexpr size_t kRowsOfOneRead = 4;
// A task of up to this many tiles needs as many weights as one of a single row.
constexpr size_t kTilesOfOneRead = 4;
// Weights of this size stay in a core's cache, so a few rows at a time can take all their steps.
constexpr size_t kCachedWeightBytes = 256 << 10;
constexpr size_t kMostTaskTiles = 4;
// Up to this depth a tile is over too soon to pay for an epilogue of its own.
constexpr size_t kShallowDepth = 64, kFewTaskRows = kMostTaskTiles * kMostTileRows;

}  // namespace

// How a step is divided into tasks, each a group of rows times a range of panels.
struct Block::Division {
  bool is_parallel = false;
  size_t group_rows = 0, groups = 0;
  size_t range_panels = 0, ranges = 0;
  bool streams = false;
  // Unless it streams: the depth that a task's panels take at a time, and the sums in its scratch.
  size_t slab = 0, sum_floats = 0;
  bool decodes = false;  // a slab of float32 weights follows those
};

// A task's share of one job.
struct Block::Task {
  const Division& division;
  const Rows& input;
  size_t depth;
  size_t row, rows;
  size_t first_panel, end_panel;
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

Block::Division Block::Divide(size_t matrices, size_t panels, size_t depth) const {
  const size_t tile_rows = method_.set.floats->tile_rows;
  const size_t panel_weights = matrices * kPanelColumns * depth;
  const size_t work = panels * panel_weights * std::max(rows_, kRowsOfOneRead);
  const bool is_parallel = workers_ && work >= kLeastParallelWork;
  size_t least_tasks = kLeastTasks;
  while (least_tasks > 1 && work < least_tasks * kLeastTaskWork) least_tasks /= 2;

  // A narrow output has few panels, so its rows are divided further.
  size_t group_rows = CeilDiv(rows_, CeilDiv(rows_, kMostGroupRows));
  if (is_parallel && CeilDiv(rows_, group_rows) * panels < least_tasks) {
    const size_t least = CeilDiv(least_tasks, panels);
    group_rows = CeilDiv(rows_, least);
    if (CeilDiv(rows_, group_rows) < least) --group_rows;
    // Whole tiles; but cutting a group shorter than two would nearly double the reads of weights.
    if (group_rows >= kMostTileRows) group_rows -= group_rows % tile_rows;
    group_rows = std::max(group_rows, std::min(tile_rows, rows_));
  }
  const size_t groups = CeilDiv(rows_, group_rows);

  // Each task should outlast its dispatch, as long as enough are left.
  const size_t reads = CeilDiv(group_rows, kTilesOfOneRead * tile_rows);
  const size_t worthwhile =
      std::min(CeilDiv(kLeastTaskWeights, panel_weights * reads), groups * panels / least_tasks);
  Division division;
  division.is_parallel = is_parallel;
  division.group_rows = group_rows;
  division.groups = groups;
  division.streams = group_rows <= tile_rows;
  if (division.streams) {
    division.range_panels =
        is_parallel ? std::max(CeilDiv(groups * panels, kMostTasks), worthwhile) : panels;
  } else {
    const size_t wanted =
        is_parallel ? std::max(groups * panels / kTasksPerStep, worthwhile) : panels;
    FitToScratch(matrices, wanted, depth, division);
  }
  division.ranges = CeilDiv(panels, division.range_panels);
  return division;
}

// The sums of a task's panels come first. What is left holds a slab of decoded weights.
void Block::FitToScratch(size_t matrices, size_t wanted_panels, size_t depth,
                         Division& division) const {
  const size_t panel_bytes = matrices * division.group_rows * kPanelRowBytes;
  const size_t most_bytes = std::min(scratch_bytes_ - std::min(scratch_bytes_, kDecodedChunkBytes),
                                     kMostTaskPanels * division.group_rows * kPanelRowBytes);
  division.range_panels = std::max<size_t>(std::min(wanted_panels, most_bytes / panel_bytes), 1);
  const size_t sum_bytes = division.range_panels * panel_bytes;
  const size_t room = (scratch_bytes_ - sum_bytes) / kDecodedChunkBytes;
  const size_t chunks = CeilDiv(depth, kChunkDepth);
  const size_t slabs = CeilDiv(chunks, std::clamp<size_t>(room, 1, kMostSlabChunks));
  division.slab = CeilDiv(chunks, slabs) * kChunkDepth;
  division.sum_floats = sum_bytes / sizeof(float);
  division.decodes = room > 0;
}

void Block::Multiply(const Rows& rows, size_t depth, const Job* jobs, size_t count) const {
  size_t panels = 0;
  for (size_t i = 0; i < count; ++i) panels += jobs[i].panels;
  const Division division = Divide(jobs[0].count, panels, depth);
  const size_t padded_depth = RoundUp(depth, method_.DepthStep());

  // Neighbouring tasks share their rows, so that a thread meets those that it wrote. With very few
  // rows they share their panels instead, which take longer to fetch.
  const bool shares_panels = rows_ <= kMostTileRows;
  const auto run = [&](size_t index) {
    const size_t inner = shares_panels ? division.groups : division.ranges;
    const size_t slow = index / inner, fast = index % inner;
    const size_t row = (shares_panels ? fast : slow) * division.group_rows;
    const size_t begin = (shares_panels ? slow : fast) * division.range_panels;
    for (size_t i = 0, start = 0; i < count; start += jobs[i++].panels) {
      const Job& job = jobs[i];
      const size_t from = std::max(begin, start);
      const size_t to = std::min(begin + division.range_panels, start + job.panels);
      if (from >= to) continue;
      const Task task{division,
                      rows,
                      padded_depth,
                      row,
                      std::min(division.group_rows, rows_ - row),
                      job.first_panel + from - start,
                      job.first_panel + to - start};
      if (division.streams) {
        Stream(task, job);
      } else if (workers_) {
        workers_->With([&](float* scratch) { MultiplyBySlabs(task, job, scratch); });
      } else {
        MultiplyBySlabs(task, job, own_scratch_);
      }
    }
  };
  const size_t tasks = division.groups * division.ranges;
  if (division.is_parallel && tasks > 1) return context_.ParallelFor(tasks, run);
  for (size_t index = 0; index < tasks; ++index) run(index);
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
  float* decoded = task.division.decodes ? scratch + task.division.sum_floats : nullptr;
  const size_t slab = task.division.slab;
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
  const bool is_last = job.epilogue && matrix + 1 == job.count && k + depth == task.depth;
  const Matrix& weights = job.matrices[matrix];
  // Filled in place: a copy reads back narrower stores, and so waits for the last results' too.
  Product product;
  product.panel = weights.PanelAt(panel);
  product.columns = weights.Columns(panel);
  product.begin = job.first_depth + k;
  product.depth = depth;
  product.rows = task.input.At(k, task.row);
  product.row_count = task.rows;
  product.row_stride = task.input.row_stride();
  product.chunk_stride = task.input.chunk_stride();
  product.lone_row = lone_row_;
  product.sums = own;
  product.accumulate = product.begin > 0;
  product.decoded = decoded;
  product.next_read = next_read;
  product.streams = task.division.streams;
  product.destination = {};
  product.completion = {nullptr, &finish};
  if (is_last) job.epilogue->Direct({panel, task.row, task.rows}, product.destination);
  const bool finishes = is_last && !product.destination.out;
  const bool finishes_at_once =
      finishes && task.depth <= kShallowDepth && task.rows <= kFewTaskRows;
  if (finishes_at_once) {
    job.epilogue->Claim({panel, task.row, task.rows});
  } else if (finishes) {
    job.epilogue->Claim({panel, task.row, std::min(task.rows, kMostTileRows)});
    product.completion.call = [](const void* body, size_t row, size_t rows) {
      (*static_cast<decltype(&finish)>(body))(row, rows);
    };
  }
  weights.multiply(product);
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
  // One short tile would not pay for the setup of each panel.
  const size_t least_tiles = kMostTileRows / tile_rows;
  if (demand_.weight_bytes > kCachedWeightBytes || tiles < least_tiles) return 0;
  for (size_t rows = std::clamp(tiles / 2, least_tiles, kMostTaskTiles) * tile_rows; rows > 0;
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
