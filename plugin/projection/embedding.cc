// Embeddings: rows of a 16-bit table, or columns of a matrix that a projection also reads.
#include "host/workers.h"
#include "projection/weights.h"

namespace glufuse {
namespace {

// The table has `width` entries of `depth` values each.
class Lookup : public Kernel {
 protected:
  Lookup(const StoredMatrix::Description& table, const Attributes& attributes, bool zeros_outside)
      : plan_(attributes), K_(table.K), N_(table.N), zeros_outside_(zeros_outside) {}

  // Calls read(entry, out) for each index. `cost` is that of one, in elements.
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

  // As GatherBlockQuantized gives, where Gather fails.
  bool zeros_outside_;
};

class Embedding : public Lookup {
 public:
  Embedding(Type type, const Attributes& attributes, const InstructionSet& set)
      : Lookup(StoredMatrix::Describe(attributes, 0, 1, type), attributes, false),
        kernels_(*set.floats),
        type_(type),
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
  TiedEmbedding(const Storage& storage, const Attributes& attributes, const InstructionSet& set)
      : Lookup(StoredMatrix::Describe(attributes, 0, 1, storage.types[0]), attributes,
               !storage.format->block_sizes.empty()),
        encoding_(*storage.format, attributes, 1, set),
        matrix_(attributes, encoding_, *storage.format,
                StoredMatrix::Describe(attributes, 0, 1, storage.types[0])) {}

  void Run(Context& context) const override {
    const Matrix matrix = matrix_.Read(context);
    const auto read_column = matrix.format->decoder(encoding_.set).read_column;
    // A column brings its whole panel in from memory.
    ForEachIndex(context, K_ * kAdditionsPerElement, [&](size_t entry, float* out) {
      read_column(matrix.PanelAt(entry / kPanelColumns), entry % kPanelColumns, K_, out);
    });
  }

 private:
  RowEncoding encoding_;
  StoredMatrix matrix_;
};

}  // namespace

void AddEmbeddingOps(std::vector<OpDefinition>& ops) {
  const std::vector<Type> outputs = {Type::kFloat32};
  for (const Type index : {Type::kInt64, Type::kInt32}) {
    for (const Storage& storage : AllStorages(1)) {
      if (!storage.format->is_table) continue;
      ops.push_back({"TiedEmbedding" + storage.Suffix(),
                     storage.Inputs({index}, false),
                     outputs,
                     OutputShape::kEmbedded,
                     {},
                     Creator<TiedEmbedding>(storage)});
    }
    for (const Type type : {Type::kBfloat16, Type::kFloat16}) {
      ops.push_back({type == Type::kFloat16 ? "EmbeddingHalf" : "Embedding",
                     {index, type},
                     outputs,
                     OutputShape::kEmbedded,
                     {},
                     Creator<Embedding>(type)});
    }
  }
}

}  // namespace glufuse
