// A mixture of experts. The rows that the router sends to each expert go through that expert's MLP,
// and all experts of a block share each parallel step. No other expert's weights are touched.
#include <deque>

#include "activation/attributes.h"
#include "experts/routing.h"
#include "experts/stack.h"
#include "gemm/driver.h"
#include "host/registry.h"
#include "projection/kernel.h"

namespace glufuse {
namespace {

// The inputs are x, the router's logits, perhaps its weights, and then the parts and the bias of
// the up and of the down matrices.
size_t FirstExpertInput(const Attributes& attributes) {
  return ReadWeighting(attributes) == Weighting::kGiven ? 3 : 2;
}

// Some rows of one expert, on their way through its MLP.
struct ExpertRows {
  const Route* routes;
  size_t count;
  bool is_single_row;  // Whether the expert has no other row, in this block or any other.
  Matrix up[kMaxJobMatrices], down;
  Rows input, hidden;
  float* results;
};

class Moe : public Kernel {
 public:
  Moe(const Attributes& attributes, const InstructionSet& set)
      : plan_(attributes),
        router_(attributes),
        encoding_(ChooseRows(attributes, ReadFormat(attributes), 2, set).encoding),
        digit_encoding_(DigitRows(set)),
        up_(attributes, 0, FirstExpertInput(attributes), router_.experts(),
            size_t(1 + attributes.Int("gated", 0, 1)), encoding_, set),
        down_(attributes, 1, FirstExpertInput(attributes) + ReadFormat(attributes).parts.size() + 1,
              router_.experts(), 1, encoding_, set),
        activation_(ReadNamedActivation(attributes, /*has_value=*/up_.count() == 2)) {
    if (down_.K() != up_.N() || down_.N() != up_.K()) {
      Fail("the sizes of the matrices do not fit together");
    }
    attributes.Int("tile", 1, kMaxRowBlock);
    plan_.RequireWorkspace(MinWorkerBytes(plan_.tile));
    const size_t shared_bytes = plan_.tile * RowBytes() + router_.TableBytes(kRoutedTokens);
    attributes.Int("shared_workspace_bytes", int64_t(shared_bytes), int64_t{1} << 46);
  }

  void Run(Context& context) const override {
    const Tensor x = context.Input(0);
    const size_t width = up_.K(), experts = router_.experts();
    if (x.shape.empty() || size_t(x.shape.back()) != width) {
      Fail("the input's shape " + Describe(x.shape) + " does not end in " + std::to_string(width));
    }
    const size_t tokens = ElementCount(x.shape) / width;
    const Shape routed = {int64_t(tokens), int64_t(experts)};
    const float* logits = FloatsOfShape(context.Input(1), routed, "the router's logits");
    const float* weights = router_.takes_weights()
                               ? FloatsOfShape(context.Input(2), routed, "the router's weights")
                               : nullptr;
    const Matrix up = up_.Read(context), down = down_.Read(context);
    float* const y = static_cast<float*>(context.Output(x.shape));
    for (size_t first = 0; first < tokens; first += kRoutedTokens) {
      const size_t count = std::min(kRoutedTokens, tokens - first);
      Scratch table(context, router_.TableBytes(count));
      Route* const routes = reinterpret_cast<Route*>(table.floats());
      const std::vector<size_t> ends =
          router_.Run(context, logits + first * experts,
                      weights ? weights + first * experts : nullptr, count, routes);
      ForEachRange(context, count, Grain(count, width / kAdditionsPerElement, 1),
                   [&](size_t begin, size_t end) {
                     std::fill(y + (first + begin) * width, y + (first + end) * width, 0.0f);
                   });
      RunExperts(context,
                 {up, down, static_cast<const float*>(x.data) + first * width, y + first * width},
                 routes, ends);
    }
  }

 private:
  struct Operands {
    const Matrix &up, &down;
    const float* x;
    float* y;
  };
  using Block = std::deque<ExpertRows>;

  size_t RowBytes() const {
    return encoding_.RowBytes(up_.K()) + encoding_.RowBytes(up_.N()) + ResultBytes();
  }
  size_t ResultBytes() const { return RoundUp(down_.N(), kPanelColumns) * sizeof(float); }

  // Fills blocks of at most `tile` rows with one expert after another. An expert is divided only
  // if it has more rows than that, since each part reads all of its weights.
  void RunExperts(Context& context, const Operands& operands, const Route* routes,
                  const std::vector<size_t>& ends) const {
    const size_t max_rows = std::min(plan_.tile, ends.back());
    Scratch memory(context, max_rows * RowBytes());
    GroupedGemm gemm(context, plan_.workspace_bytes, max_rows, std::max(up_.K(), up_.N()));
    Block block;
    size_t rows = 0;
    for (size_t expert = 0, next = 0; expert < ends.size(); ++expert) {
      const size_t all_rows = ends[expert] - next;
      while (next < ends[expert]) {
        const size_t count =
            std::min(ends[expert] - next, CeilDiv(all_rows, CeilDiv(all_rows, max_rows)));
        if (rows + count > max_rows) {
          RunBlock(context, gemm, operands, block, rows);
          block.clear();
          rows = 0;
        }
        void* room = Offset(memory.floats(), rows * RowBytes());
        block.push_back(Prepare(operands, expert, all_rows, routes + next, count, room));
        rows += count;
        next += count;
      }
    }
    if (rows) RunBlock(context, gemm, operands, block, rows);
  }

  // Describes `count` of an expert's `all_rows` rows, which take their memory from `room`.
  ExpertRows Prepare(const Operands& operands, size_t expert, size_t all_rows, const Route* routes,
                     size_t count, void* room) const {
    Matrix up[kMaxJobMatrices] = {}, down;
    up_.Select(operands.up, expert, up);
    down_.Select(operands.down, expert, &down);
    if (all_rows <= up_.max_digit_rows()) {
      const float* shares = up_.Shares(expert, up);
      for (size_t i = 0; shares && i < up_.count(); ++i) up[i].UseDigits(digit_encoding_, shares);
    }
    if (all_rows <= down_.max_digit_rows()) {
      if (const float* shares = down_.Shares(expert, &down))
        down.UseDigits(digit_encoding_, shares);
    }
    void* hidden = Offset(room, count * encoding_.RowBytes(up_.K()));
    void* results = Offset(hidden, count * encoding_.RowBytes(up_.N()));
    return {routes,
            count,
            all_rows == 1,
            {up[0], up[1]},
            down,
            Rows(*up[0].encoding, room, count),
            Rows(*down.encoding, hidden, count),
            static_cast<float*>(results)};
  }

  // Calls body(expert's rows, row) on each row of a block.
  template <class Body>
  static void ForEachExpertRow(Context& context, const Block& block, size_t rows,
                               size_t row_elements, Body body) {
    ForEachRange(context, rows, Grain(rows, row_elements, 1), [&](size_t begin, size_t end) {
      size_t start = 0;
      for (const ExpertRows& own : block) {
        for (size_t row = std::max(begin, start); row < std::min(end, start + own.count); ++row) {
          body(own, row - start);
        }
        start += own.count;
      }
    });
  }

  void RunBlock(Context& context, GroupedGemm& gemm, const Operands& operands, const Block& block,
                size_t rows) const {
    const size_t width = up_.K(), hidden_size = up_.N();
    ForEachExpertRow(context, block, rows, width, [&](const ExpertRows& own, size_t row) {
      const Source source = {Type::kFloat32, operands.x, width, {}, own.up[0].shares};
      own.input.From(row).Load(source, own.routes[row].index, 0, 1);
    });
    std::deque<ToRows> activations;
    std::deque<ToOutput> stores;
    std::vector<GroupJob> ups, downs;
    bool needs_rounding = false;
    for (const ExpertRows& own : block) {
      const Matrix* value = up_.count() == 2 ? &own.up[1] : nullptr;
      const Epilogue* activate =
          &activations.emplace_back(own.up[0], value, activation_, own.hidden, 0);
      const Epilogue* store = &stores.emplace_back(own.down, Activation{},
                                                   Output{Type::kFloat32, own.results, nullptr});
      ups.push_back({&own.input,
                     own.count,
                     own.is_single_row,
                     {own.up, up_.count(), 0, own.up[0].Panels(), activate}});
      downs.push_back(
          {&own.hidden, own.count, own.is_single_row, {&own.down, 1, 0, own.down.Panels(), store}});
      needs_rounding |= own.down.encoding->round_rows != nullptr;
    }
    gemm.Multiply(ups);
    ForEachExpertRow(context, block, needs_rounding ? rows : 0, hidden_size,
                     [&](const ExpertRows& own, size_t row) {
                       if (own.down.encoding->round_rows)
                         own.hidden.Round(hidden_size, own.down.shares, row, row + 1);
                     });
    gemm.Multiply(downs);
    AddResults(context, block, rows, operands.y);
  }

  // Several experts add to one token, so the tasks divide the columns. Each token gets its experts'
  // results in their order.
  void AddResults(Context& context, const Block& block, size_t rows, float* y) const {
    const size_t width = down_.N();
    const size_t grain = Grain(width, CeilDiv(rows, 2), 4 * kPanelColumns);
    ForEachRange(context, width, grain, [&](size_t begin, size_t end) {
      for (const ExpertRows& own : block) {
        for (size_t row = 0; row < own.count; ++row) {
          const auto [token, weight] = own.routes[row];
          const float* result = own.results + row * width;
          float* total = y + token * width;
          for (size_t column = begin; column < end; ++column)
            total[column] += weight * result[column];
        }
      }
    });
  }

  Plan plan_;
  Router router_;
  RowEncoding encoding_, digit_encoding_;
  ExpertStack up_, down_;
  Activation activation_;
};

Signature MoeTypes(const Attributes& attributes) {
  std::vector<Type> inputs(FirstExpertInput(attributes), Type::kFloat32);
  for (size_t stack = 0; stack < 2; ++stack) {
    AppendPartTypes(attributes, ReadFormat(attributes), inputs);
    inputs.push_back(Type::kFloat32);
  }
  return {inputs, {Type::kFloat32}};
}

}  // namespace

void RegisterExperts(Registry& registry) {
  registry.AddPool("MoE", 4,
                   {.schema = ProjectionSchema(),
                    .node_types = MoeTypes,
                    .output_shape = SameShapeAsInput,
                    .create = Creator<Moe>()});
  registry.AddConstant("max_experts", kMaxExperts);
  registry.AddConstant("routed_tokens", kRoutedTokens);
}

}  // namespace glufuse
