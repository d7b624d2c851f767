// CumSum. The input is viewed as [outer, length, inner], where length is the scanned axis.
#include "host/workers.h"
#include "reductions/family.h"

namespace glufuse {
namespace {

class CumSum : public Kernel {
 public:
  CumSum(const Attributes& attributes, const InstructionSet& set)
      : kernels_(ReductionKernelsFor(set)),
        plan_(attributes),
        axis_(int64_t(std::clamp(attributes.Values("axis", Type::kInt64, 1)[0], -0x1p53, 0x1p53))),
        exclusive_(attributes.Int("exclusive", 0, 1)),
        reverse_(attributes.Int("reverse", 0, 1)),
        segment_(size_t(attributes.Int("segment", 1, kMaxTile))) {}

  void Run(Context& context) const override {
    const Tensor x = context.Input(0);
    const size_t axis = NormalizeAxis(axis_, x.shape);
    void* y = context.Output(x.shape);
    if (ElementCount(x.shape) == 0) return;
    const size_t outer = ElementCount(x.shape, 0, axis), inner = ElementCount(x.shape, axis + 1);
    const size_t length = size_t(x.shape[axis]);
    const Scan scan{x.type, exclusive_, reverse_, x.data, y, length, inner == 1 ? length : inner};
    inner == 1 ? ScanRows(context, scan, outer) : ScanColumns(context, scan, outer);
  }

 private:
  static Scan From(Scan scan, size_t element) {
    scan.in = Offset(scan.in, element * SizeOf(scan.type));
    scan.out = Offset(scan.out, element * SizeOf(scan.type));
    return scan;
  }

  void ScanRows(Context& context, const Scan& scan, size_t rows) const {
    // Scanning rows needs no scratch, so the tile may shrink until every thread has a share.
    const size_t tile = std::min(plan_.tile, Grain(rows, scan.length, kRowsPerVector));
    ForEachRange(context, rows, Grain(rows, scan.length, tile), [&](size_t begin, size_t end) {
      for (size_t row = begin; row < end; row += tile) {
        kernels_.scan_rows(From(scan, row * scan.stride), std::min(tile, end - row), segment_);
      }
    });
  }

  void ScanColumns(Context& context, const Scan& scan, size_t outer) const {
    // The columns are cut into equal strips, which are whole vectors where the tile allows.
    const size_t inner = scan.stride, share = CeilDiv(inner, CeilDiv(inner, plan_.tile));
    const size_t tile = std::min({plan_.tile, inner, RoundUp(share, kRowsPerVector)});
    const size_t sum_bytes = scan.type == Type::kFloat32 ? 0 : tile * sizeof(float);
    plan_.RequireWorkspace(sum_bytes);
    WorkerScratch workers(context, sum_bytes);
    const size_t strips = CeilDiv(inner, tile), items = outer * strips;
    const size_t grain = Grain(items, CeilDiv(tile * scan.length, kAdditionsPerElement), 1);
    ForEachRange(context, items, grain, [&](size_t begin, size_t end) {
      workers.With([&](float* sums) {
        for (size_t item = begin; item < end; ++item) {
          const size_t column = item % strips * tile;
          kernels_.scan_columns(From(scan, item / strips * scan.length * inner + column),
                                std::min(tile, inner - column), sums);
        }
      });
    });
  }

  const ReductionKernels& kernels_;
  Plan plan_;
  int64_t axis_;
  bool exclusive_, reverse_;
  size_t segment_;
};

}  // namespace

OpDefinition CumSumOp() {
  return {
      .schema = SameFloatSchema(1), .output_shape = SameShapeAsInput, .create = Creator<CumSum>()};
}

}  // namespace glufuse
