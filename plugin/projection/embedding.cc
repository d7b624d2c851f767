// Embeddings: rows of a plain table, or columns of a packed matrix that a projection also reads.
#include "host/workers.h"
#include "projection/family.h"
#include "projection/weights.h"

namespace glufuse {
namespace {

// Looks up indices in a table of N entries, each of which has K values.
class Lookup : public Kernel {
 protected:
  Lookup(const MatrixSpec& table, const Attributes& attributes, bool zeros_outside)
      : plan_(attributes), K_(table.K), N_(table.N), zeros_outside_(zeros_outside) {}

  // Calls read(entry, out) for each index. `cost` is the cost of one call, in elements.
  template <class Read>
  void ForEachIndex(Context& context, size_t cost, Read read) const {
    const Tensor indices = context.Input(0);
    Shape shape = indices.shape;
    shape.push_back(int64_t(K_));
    float* y = static_cast<float*>(context.Output(shape));
    const size_t count = ElementCount(indices.shape);
    ForEachRange(context, count, Grain(count, cost, plan_.tile), [&](size_t begin, size_t end) {
      for (size_t i = begin; i < end; ++i) {
        if (const std::optional<size_t> entry = Entry(indices, i)) {
          read(*entry, y + i * K_);
        } else {
          std::fill_n(y + i * K_, K_, 0.0f);
        }
      }
    });
  }

  Plan plan_;
  size_t K_, N_;

 private:
  std::optional<size_t> Entry(const Tensor& indices, size_t i) const {
    const int64_t index = indices.type == Type::kInt64
                              ? static_cast<const int64_t*>(indices.data)[i]
                              : static_cast<const int32_t*>(indices.data)[i];
    const int64_t size = int64_t(N_);
    if (index < -size || index >= size) {
      if (zeros_outside_) return {};
      Fail("index " + std::to_string(index) + " is outside a table of " + std::to_string(size));
    }
    return size_t(index < 0 ? index + size : index);
  }

  // Whether an index outside the table gives zeros, as in GatherBlockQuantized, or an error, as in
  // Gather.
  bool zeros_outside_;
};

class Embedding : public Lookup {
 public:
  Embedding(const MatrixSpec& table, const Attributes& attributes, const InstructionSet& set)
      : Lookup(table, attributes, /*zeros_outside=*/false),
        kernels_(*set.floats),
        type_(attributes.InputTypes()[1]),
        table_(attributes, 1, "rows", {int64_t(N_), int64_t(K_)}) {}

  void Run(Context& context) const override {
    const void* table = table_.Read(context);
    ForEachIndex(context, CeilDiv(K_, kAdditionsPerElement), [&](size_t entry, float* out) {
      kernels_.widen(type_, Offset(table, entry * K_ * SizeOf(type_)), out, K_);
    });
  }

 private:
  const FloatKernels& kernels_;
  Type type_;
  StoredInput table_;
};

class TiedEmbedding : public Lookup {
 public:
  TiedEmbedding(const MatrixSpec& table, const Attributes& attributes, const InstructionSet& set)
      : Lookup(table, attributes, /*zeros_outside=*/!table.format->block_sizes.empty()),
        encoding_(ChooseRows(attributes, *table.format, 1, set).encoding),
        matrix_(attributes, table, encoding_, set) {}

  void Run(Context& context) const override {
    const Matrix matrix = matrix_.Read(context);
    // Reading one column brings its whole panel in from memory, which sets the cost.
    ForEachIndex(context, K_ * kAdditionsPerElement, [&](size_t entry, float* out) {
      matrix.read_column(matrix.PanelAt(entry / kPanelColumns), entry % kPanelColumns, K_, out);
    });
  }

 private:
  RowEncoding encoding_;
  StoredMatrix matrix_;
};

// Returns the format of a tied embedding's matrix, or null for a plain table.
const Format* ReadTiedFormat(const Attributes& attributes) {
  std::vector<std::string> names = {"table"};
  std::vector<const Format*> formats = {nullptr};
  for (const Format& format : AllFormats()) {
    if (!format.allows_lookup) continue;
    names.push_back(format.name);
    formats.push_back(&format);
  }
  return formats[attributes.OneOf("format", names)];
}

Signature EmbeddingTypes(const Attributes& attributes) {
  std::vector<Type> inputs = {InputTypeAmong(attributes, 0, {Type::kInt64, Type::kInt32})};
  if (const Format* format = ReadTiedFormat(attributes)) {
    AppendPartTypes(attributes, *format, inputs);
  } else {
    inputs.push_back(InputTypeAmong(attributes, 1, FloatTypes()));
  }
  return {inputs, {Type::kFloat32}};
}

std::optional<SymbolicShape> EmbeddingShape(const ShapeContext& node, size_t) {
  SymbolicShape shape = node.InputShape(0);
  shape.sizes.push_back(node.FindInt("K_0").value_or(-1));
  shape.names.emplace_back();
  return shape;
}

std::unique_ptr<Kernel> CreateEmbedding(const Attributes& attributes, const InstructionSet& set) {
  const MatrixSpec table =
      MatrixSpec::Read(attributes, ReadTiedFormat(attributes), /*number=*/0, /*first_input=*/1);
  if (table.format) return std::make_unique<TiedEmbedding>(table, attributes, set);
  return std::make_unique<Embedding>(table, attributes, set);
}

}  // namespace

OpDefinition EmbeddingOp() {
  return {.schema = VariadicSchema(WithWeightTypes({Type::kInt64, Type::kInt32}), Type::kFloat32),
          .node_types = EmbeddingTypes,
          .output_shape = EmbeddingShape,
          .create = CreateEmbedding};
}

}  // namespace glufuse
