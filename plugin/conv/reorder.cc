// Turns channels-first images into channels-last ones, or back, at the border of a region.
#include "conv/family.h"
#include "host/early_wake.h"
#include "host/workers.h"

namespace glufuse {
namespace {

class Reorder : public Kernel {
 public:
  Reorder(const Attributes& attributes, const InstructionSet& set)
      : kernels_(ConvKernelsFor(set)),
        plan_(attributes),
        is_entry_(attributes.Flag("entry")),
        perm_(attributes.FindInts("perm").value_or(Shape{})) {
    if (perm_ != Shape{0, 2, 1} && perm_ != Shape{0, 2, 3, 1} && perm_ != Shape{0, 3, 1, 2}) {
      Fail("attribute 'perm' must move the channels of an image or a sequence");
    }
  }

  void Run(Context& context) const override {
    const Tensor x = context.Input(0);
    if (x.shape.size() != perm_.size()) {
      Fail("the input has the shape " + Describe(x.shape) + ", but needs rank " +
           std::to_string(perm_.size()));
    }
    Shape shape;
    for (const int64_t axis : perm_) shape.push_back(x.shape[size_t(axis)]);
    float* out = static_cast<float*>(context.Output(shape));
    if (is_entry_) {
      early_wake_.Begin(context);
    } else {
      EarlyWake::End();
    }
    if (ElementCount(shape) == 0) return;
    // Each image is a matrix, whose columns start at the axis that moves to the front.
    const size_t rows = ElementCount(x.shape, 1, size_t(perm_[1]));
    const size_t columns = ElementCount(x.shape, size_t(perm_[1]));
    Transpose(context, {static_cast<const float*>(x.data), columns, out, rows, rows, columns},
              size_t(shape[0]));
  }

 private:
  // A task moves about this many values. Fewer take less time than handing them to a thread.
  static constexpr size_t kTaskValues = 8192;

  // Cuts each image along its longer side, into parts that start on a cache line.
  void Transpose(Context& context, const Transposition& image, size_t batches) const {
    const size_t values = image.rows * image.columns, length = std::max(image.rows, image.columns);
    // The divisions below would take longer than moving a tiny image.
    if (batches == 1 && values <= kTaskValues) return kernels_.transpose(image);
    // An even number of tasks gives each of two threads the pixels that it has in a convolution.
    const size_t tasks = std::clamp<size_t>(batches * values / kTaskValues / 2 * 2, 1, kMaxTasks);
    const size_t parts = std::max<size_t>(1, std::min(tasks / batches, length / kLineFloats));
    const auto start_of = [&](size_t part) {
      return part == parts ? length : length / kLineFloats * part / parts * kLineFloats;
    };
    const size_t items = batches * parts;
    ForEachRange(context, items, CeilDiv(items, tasks), [&](size_t begin, size_t end) {
      for (size_t item = begin; item < end; ++item) {
        const size_t first = start_of(item % parts), count = start_of(item % parts + 1) - first;
        Transposition part = image;
        part.from += item / parts * values;
        part.to += item / parts * values;
        if (image.rows == length) {
          part.from += first * part.from_stride, part.to += first, part.rows = count;
        } else {
          part.from += first, part.to += first * part.to_stride, part.columns = count;
        }
        kernels_.transpose(part);
      }
    });
  }

  const ConvKernels& kernels_;
  Plan plan_;
  bool is_entry_;
  Shape perm_;
  EarlyWake early_wake_;
};

}  // namespace

OpDefinition ReorderOp() {
  return {.schema = {.signatures = {Float32Signature(1, 1)}}, .create = Creator<Reorder>()};
}

}  // namespace glufuse
