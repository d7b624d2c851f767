#include "gemm/driver.h"

namespace glufuse {
namespace {

// A K block has at most this many chunks. The float32 rows of a full group then take 132 * 6 * 512
// bytes, or 396 KiB, which fits an L2 cache of 512 KiB.
constexpr size_t kMaxKBlockChunks = 6;
// A parallel step has at least kMinTasks tasks where its rows and panels allow, and aims for
// RowEncoding::wanted_tasks. It has fewer if each would have under kMinTaskWork multiply-adds.
constexpr size_t kMinTasks = 16;
constexpr size_t kMinTaskWork = 1 << 17, kMinTaskWeights = 1 << 16;
// Each group of rows reads the weights once, so with 132 rows a weight is loaded once for 132
// multiply-adds. More rows would outgrow the L2 cache (see kMaxKBlockChunks). 132 is a whole number
// of register tiles of 4, 6 or 12 rows.
constexpr size_t kMaxGroupRows = 132;
constexpr size_t kMaxTaskPanels = 8;
// Up to this many rows the time goes into reading the weights, so fewer rows take just as long.
constexpr size_t kRowsOfOneRead = 4;
// A task of up to this many register tiles is sized like a task of a single row.
constexpr size_t kTilesOfOneRead = 4;
// Weights of up to half of a 512 KiB L2 cache stay in it. Each task can then take a few rows
// through all the steps of a node.
constexpr size_t kCachedWeightBytes = 256 << 10;
constexpr size_t kMaxTaskTiles = 4;
// Up to this K a register tile takes too little time to pay for an epilogue call of its own.
constexpr size_t kSmallK = 64, kFewTaskRows = kMaxTaskTiles * kMaxTileRows;

size_t WantedScratchBytes(size_t rows, size_t K) {
  const size_t chunks = std::min(CeilDiv(K, kChunkK), kMaxKBlockChunks);
  return chunks * kDecodedChunkBytes +
         kMaxTaskPanels * std::min(rows, kMaxGroupRows) * kPanelRowBytes;
}

size_t AllowedScratchBytes(size_t rows, size_t K, size_t worker_bytes) {
  return std::min(WantedScratchBytes(rows, K), worker_bytes / kCacheLine * kCacheLine);
}

}  // namespace

// How a step is divided into tasks. Each task is a group of rows times a range of panels.
struct RowBlock::TaskSplit {
  bool is_parallel = false;
  size_t group_rows = 0, groups = 0;
  size_t range_panels = 0, ranges = 0;
  bool streams = false;
  // If the step does not stream: how much of K a task takes at a time, and how many floats of its
  // scratch hold sums.
  size_t k_block = 0, sum_floats = 0;
  // Whether the scratch also has room for one K block of weights, decoded to float32.
  bool decodes = false;
};

// A task's share of one job.
struct RowBlock::Task {
  const TaskSplit& split;
  const Rows& input;
  size_t K;
  size_t row, rows;
  size_t first_panel, end_panel;
};

float* RowBlock::Take(size_t row_bytes) {
  float* taken = static_cast<float*>(Offset(memory_->floats(), taken_bytes_));
  taken_bytes_ += rows_ * row_bytes;
  return taken;
}

Rows RowBlock::Read(const Source& source, size_t columns) {
  const bool rereads = columns > kPanelColumns && rows_ > kRowsOfOneRead;
  if (const std::optional<Rows> own = Rows::InPlace(encoding_, source, first_row_, rereads))
    return *own;
  const Rows rows = TakeRows(source.K);
  const size_t cost = CeilDiv(source.K, encoding_.values_per_element);
  ForEachRows(cost, [&](size_t begin, size_t end) { rows.Load(source, first_row_, begin, end); });
  return rows;
}

void RowBlock::Complete(const Rows& rows, size_t K, const float* shares) const {
  if (!encoding_.round_rows) return;
  ForEachRows(K, [&](size_t begin, size_t end) { rows.Round(K, shares, begin, end); });
}

RowBlock::TaskSplit RowBlock::Divide(size_t matrices, size_t panels, size_t K) const {
  const size_t tile_rows = encoding_.floats->tile_rows;
  const size_t panel_weights = matrices * kPanelColumns * K;
  const size_t work = panels * panel_weights * std::max(rows_, kRowsOfOneRead);
  const bool is_parallel = workers_ && work >= kMinParallelWork;
  size_t min_tasks = CeilDiv(kMinTasks, peers_);
  while (min_tasks > 1 && work < min_tasks * kMinTaskWork) min_tasks /= 2;

  // A narrow output has few panels, so its rows are divided further.
  size_t group_rows = CeilDiv(rows_, CeilDiv(rows_, kMaxGroupRows));
  if (is_parallel && CeilDiv(rows_, group_rows) * panels < min_tasks) {
    const size_t min_groups = CeilDiv(min_tasks, panels);
    group_rows = CeilDiv(rows_, min_groups);
    if (CeilDiv(rows_, group_rows) < min_groups) --group_rows;
    // Round down to whole register tiles, unless the group is so short that this could nearly
    // double the reads of the weights.
    if (group_rows >= kMaxTileRows) group_rows -= group_rows % tile_rows;
    group_rows = std::max(group_rows, std::min(tile_rows, rows_));
  }
  const size_t groups = CeilDiv(rows_, group_rows);

  // Each task should take longer than its dispatch, as long as that leaves enough tasks.
  const size_t reads = CeilDiv(group_rows, kTilesOfOneRead * tile_rows);
  const size_t worthwhile =
      std::min(CeilDiv(kMinTaskWeights, panel_weights * reads), groups * panels / min_tasks);
  TaskSplit split;
  split.is_parallel = is_parallel;
  split.group_rows = group_rows;
  split.groups = groups;
  split.streams = group_rows <= tile_rows;
  if (split.streams) {
    split.range_panels =
        is_parallel ? std::max(CeilDiv(peers_ * groups * panels, kMaxTasks), worthwhile) : panels;
  } else {
    const size_t wanted =
        is_parallel ? std::max(peers_ * groups * panels / encoding_.wanted_tasks, worthwhile)
                    : panels;
    FitToScratch(matrices, wanted, K, split);
  }
  split.ranges = CeilDiv(panels, split.range_panels);
  return split;
}

// The scratch first holds the sums of a task's panels. What is left holds one K block of decoded
// weights.
void RowBlock::FitToScratch(size_t matrices, size_t wanted_panels, size_t K,
                            TaskSplit& split) const {
  const size_t panel_bytes = matrices * split.group_rows * kPanelRowBytes;
  const size_t max_bytes = std::min(scratch_bytes_ - std::min(scratch_bytes_, kDecodedChunkBytes),
                                    kMaxTaskPanels * split.group_rows * kPanelRowBytes);
  split.range_panels = std::max<size_t>(std::min(wanted_panels, max_bytes / panel_bytes), 1);
  const size_t sum_bytes = split.range_panels * panel_bytes;
  const size_t room = (scratch_bytes_ - sum_bytes) / kDecodedChunkBytes;
  const size_t chunks = CeilDiv(K, kChunkK);
  const size_t k_blocks = CeilDiv(chunks, std::clamp<size_t>(room, 1, kMaxKBlockChunks));
  split.k_block = CeilDiv(chunks, k_blocks) * kChunkK;
  split.sum_floats = sum_bytes / sizeof(float);
  split.decodes = room > 0;
}

void RowBlock::Multiply(const Rows& rows, size_t K, const Job* jobs, size_t count) const {
  size_t panels = 0;
  for (size_t i = 0; i < count; ++i) panels += jobs[i].panels;
  const TaskSplit split = Divide(jobs[0].count, panels, K);
  const auto run = [&](size_t index) { RunTask(split, rows, K, jobs, count, index); };
  const size_t tasks = split.groups * split.ranges;
  if (split.is_parallel && tasks > 1) return context_.ParallelFor(tasks, run);
  for (size_t index = 0; index < tasks; ++index) run(index);
}

void RowBlock::RunTask(const TaskSplit& split, const Rows& rows, size_t K, const Job* jobs,
                       size_t count, size_t index) const {
  const size_t padded_K = RoundUp(K, encoding_.k_step);
  // Neighbouring tasks share their rows, so that a thread tends to read the rows that it wrote.
  // With very few rows they share their panels instead, which then take longer to load.
  const bool shares_panels = rows_ <= kMaxTileRows;
  const size_t inner = shares_panels ? split.groups : split.ranges;
  const size_t slow = index / inner, fast = index % inner;
  const size_t row = (shares_panels ? fast : slow) * split.group_rows;
  const size_t begin = (shares_panels ? slow : fast) * split.range_panels;
  for (size_t i = 0, start = 0; i < count; start += jobs[i++].panels) {
    const Job& job = jobs[i];
    const size_t from = std::max(begin, start);
    const size_t to = std::min(begin + split.range_panels, start + job.panels);
    if (from >= to) continue;
    const Task task{split,
                    rows,
                    padded_K,
                    row,
                    std::min(split.group_rows, rows_ - row),
                    job.first_panel + from - start,
                    job.first_panel + to - start};
    if (split.streams) {
      Stream(task, job);
    } else if (workers_) {
      workers_->With([&](float* scratch) { MultiplyByKBlocks(task, job, scratch); });
    } else {
      MultiplyByKBlocks(task, job, own_scratch_);
    }
  }
}

// For rows that fit one register tile: reads each panel once, from end to end.
void RowBlock::Stream(const Task& task, const Job& job) const {
  alignas(kCacheLine) float own[kMaxJobMatrices * kMaxTileRows * kPanelColumns];
  const size_t distance = encoding_.prefetch_distance;
  // Nothing has prefetched the start of a thread's first task.
  for (size_t i = 0; encoding_.prefetches_start && i < job.count; ++i) {
    job.matrices[i].PrefetchStart(task.first_panel, job.k_begin, distance);
  }
  for (size_t panel = task.first_panel; panel < task.end_panel; ++panel) {
    float* sums = job.totals ? job.totals + (panel * rows_ + task.row) * kPanelColumns : own;
    for (size_t i = 0; i < job.count; ++i) {
      MultiplyPanel(task, job, i, panel, 0, task.K, sums, nullptr,
                    job.matrices[i].AddressOf(panel, job.k_begin) + distance);
    }
  }
}

// For more rows: takes one K block of a few chunks through all the panels before the next, so that
// this part of the rows stays in the cache.
void RowBlock::MultiplyByKBlocks(const Task& task, const Job& job, float* scratch) const {
  const size_t panel_floats = job.count * task.rows * kPanelColumns;
  float* decoded = task.split.decodes ? scratch + task.split.sum_floats : nullptr;
  const size_t k_block = task.split.k_block;
  const auto sums_of = [&](size_t panel) {
    if (job.totals) return job.totals + (panel * rows_ + task.row) * kPanelColumns;
    return scratch + (panel - task.first_panel) * panel_floats;
  };
  for (size_t k = 0; k < task.K; k += k_block) {
    const size_t next_k = std::min(k + k_block, task.K);
    const auto next_read = [&](size_t panel, size_t i) {
      if (i + 1 < job.count) return job.matrices[i + 1].AddressOf(panel, job.k_begin + k);
      const Matrix& first = job.matrices[0];
      if (panel + 1 < task.end_panel) return first.AddressOf(panel + 1, job.k_begin + k);
      if (next_k < task.K) return first.AddressOf(task.first_panel, job.k_begin + next_k);
      return first.AddressOf(task.end_panel, job.k_begin);
    };
    for (size_t panel = task.first_panel; panel < task.end_panel; ++panel) {
      for (size_t i = 0; i < job.count; ++i) {
        MultiplyPanel(task, job, i, panel, k, next_k - k, sums_of(panel), decoded,
                      next_read(panel, i));
      }
    }
  }
}

// `sums` belongs to the first matrix, and the sums of the second follow it. The last product of a
// panel runs the epilogue.
void RowBlock::MultiplyPanel(const Task& task, const Job& job, size_t matrix, size_t panel,
                             size_t k, size_t k_count, float* sums, float* decoded,
                             uintptr_t next_read) const {
  float* own = sums + matrix * task.rows * kPanelColumns;
  const auto finish = [&](size_t row, size_t rows) {
    const size_t skipped = row * kPanelColumns, next = row + rows;
    if (next < task.rows)
      job.epilogue->Prefetch({panel, task.row + next, std::min(rows, task.rows - next)});
    job.epilogue->Finish({panel, task.row + row, rows}, sums + skipped,
                         matrix ? own + skipped : nullptr);
  };
  const bool is_last = job.epilogue && matrix + 1 == job.count && k + k_count == task.K;
  const Matrix& weights = job.matrices[matrix];
  // The fields are set one by one. A copied struct would be read back from narrower stores, which
  // stalls until all earlier stores, including the last results, have drained.
  Product product;
  product.panel = weights.PanelAt(panel);
  product.columns = weights.Columns(panel);
  product.k_begin = job.k_begin + k;
  product.k_count = k_count;
  product.rows = task.input.At(k, task.row);
  product.row_count = task.rows;
  product.row_stride = task.input.row_stride();
  product.chunk_stride = task.input.chunk_stride();
  product.single_row = single_row_;
  product.sums = own;
  product.accumulate = product.k_begin > 0;
  product.decoded = decoded;
  product.next_read = next_read;
  product.streams = task.split.streams;
  product.destination = {};
  product.on_tile_done = {nullptr, &finish};
  if (is_last) job.epilogue->DescribeDestination({panel, task.row, task.rows}, product.destination);
  const bool finishes = is_last && !product.destination.out;
  const bool finishes_at_once = finishes && task.K <= kSmallK && task.rows <= kFewTaskRows;
  if (finishes_at_once) {
    job.epilogue->Prefetch({panel, task.row, task.rows});
  } else if (finishes) {
    job.epilogue->Prefetch({panel, task.row, std::min(task.rows, kMaxTileRows)});
    product.on_tile_done.call = [](const void* body, size_t row, size_t rows) {
      (*static_cast<decltype(&finish)>(body))(row, rows);
    };
  }
  weights.multiply(product);
  if (finishes_at_once) finish(0, task.rows);
}

// Returns how many rows a task should take through all the steps, with no barrier between them.
// Returns 0 if the threads should share each step instead.
size_t GemmDriver::RowsOfATask() const {
  const size_t tile_rows = encoding_.floats->tile_rows;
  const size_t tiles = shape_.rows / tile_rows / kMinTasks;
  // One short tile would not pay for the setup of each panel.
  const size_t min_tiles = kMaxTileRows / tile_rows;
  if (shape_.weight_bytes > kCachedWeightBytes || tiles < min_tiles) return 0;
  for (size_t rows = std::clamp(tiles / 2, min_tiles, kMaxTaskTiles) * tile_rows; rows > 0;
       rows -= tile_rows) {
    const size_t bytes =
        RoundUp(rows * shape_.row_bytes, kCacheLine) + WantedScratchBytes(rows, shape_.K);
    if (rows <= limits_.rows && bytes <= limits_.worker_bytes) return rows;
  }
  return 0;
}

RowBlock GemmDriver::BlockOf(size_t first_row, size_t max_rows, Scratch& memory) const {
  RowBlock block(context_, encoding_);
  block.first_row_ = first_row;
  block.rows_ = std::min(max_rows, shape_.rows - first_row);
  block.single_row_ = shape_.rows == 1;
  block.memory_ = &memory;
  block.scratch_bytes_ = AllowedScratchBytes(max_rows, shape_.K, limits_.worker_bytes);
  return block;
}

void GemmDriver::ForEachBlock(const std::function<void(RowBlock&)>& body) const {
  if (shape_.rows == 0) return;
  if (const size_t rows = RowsOfATask()) {
    const size_t memory_bytes = RoundUp(rows * shape_.row_bytes, kCacheLine);
    WorkerScratch workers(context_, memory_bytes + WantedScratchBytes(rows, shape_.K));
    const size_t grain = RoundUp(CeilDiv(shape_.rows, shape_.IsParallel() ? kMaxTasks : 1), rows);
    ForEachRange(context_, shape_.rows, grain, [&](size_t begin, size_t end) {
      workers.With([&](float* memory) {
        Scratch own(context_, memory);
        for (size_t row = begin; row < end; row += rows) {
          RowBlock block = BlockOf(row, rows, own);
          block.own_scratch_ = memory + memory_bytes / sizeof(float);
          body(block);
        }
      });
    });
    return;
  }
  // The blocks have equal sizes, because a short last one would read all the weights for little
  // work.
  const size_t rows = CeilDiv(shape_.rows, CeilDiv(shape_.rows, limits_.rows));
  Scratch shared(context_, rows * shape_.row_bytes);
  WorkerScratch workers(context_, AllowedScratchBytes(rows, shape_.K, limits_.worker_bytes));
  for (size_t row = 0; row < shape_.rows; row += rows) {
    RowBlock block = BlockOf(row, rows, shared);
    block.workers_ = &workers;
    body(block);
  }
}

GroupedGemm::GroupedGemm(Context& context, size_t worker_bytes, size_t max_rows, size_t max_K)
    : context_(context),
      scratch_bytes_(AllowedScratchBytes(max_rows, max_K, worker_bytes)),
      workers_(context, scratch_bytes_) {}

void GroupedGemm::Multiply(const std::vector<GroupJob>& groups) {
  const auto reads_of = [](const GroupJob& group) {
    return std::max(group.row_count, kRowsOfOneRead);
  };
  size_t reads = 0;
  for (const GroupJob& group : groups) reads += reads_of(group);
  std::vector<RowBlock> blocks;
  std::vector<RowBlock::TaskSplit> splits;
  std::vector<size_t> first_tasks;
  size_t tasks = 0, work = 0;
  for (const GroupJob& group : groups) {
    const Matrix& matrix = group.job.matrices[0];
    RowBlock block(context_, *matrix.encoding);
    block.rows_ = group.row_count;
    block.single_row_ = group.single_row;
    // Groups differ in size, so each is divided as if it had only half of its peers.
    block.peers_ = CeilDiv(reads, 2 * reads_of(group));
    block.scratch_bytes_ = scratch_bytes_;
    block.workers_ = &workers_;
    blocks.push_back(block);
    splits.push_back(block.Divide(group.job.count, group.job.panels, matrix.K));
    first_tasks.push_back(tasks);
    tasks += splits.back().groups * splits.back().ranges;
    work += group.job.count * matrix.K * matrix.N * reads_of(group);
  }
  ForEachRange(
      context_, tasks, work >= kMinParallelWork ? 1 : tasks, [&](size_t begin, size_t end) {
        for (size_t task = begin; task < end; ++task) {
          const size_t i = size_t(std::upper_bound(first_tasks.begin(), first_tasks.end(), task) -
                                  first_tasks.begin()) -
                           1;
          const Job& job = groups[i].job;
          blocks[i].RunTask(splits[i], *groups[i].rows, job.matrices[0].K, &job, 1,
                            task - first_tasks[i]);
        }
      });
}

}  // namespace glufuse
