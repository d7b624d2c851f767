// Chooses each token's experts as ONNX Runtime's MoE and QMoE do, and groups the tokens by expert.
#pragma once

#include "host/workers.h"

namespace glufuse {

constexpr int64_t kMaxExperts = 1 << 16;
// Tokens are routed this many at a time. It is fixed, because an expert's number of rows decides
// how they are multiplied, and every plan must give the same bits.
constexpr size_t kRoutedTokens = 4096;

// How the chosen experts are weighted.
enum class Weighting {
  kSoftmaxOfAll,     // MoE: the softmax of all logits also ranks the experts.
  kSoftmaxOfChosen,  // QMoE
  kGiven,            // QMoE with the input router_weights
};

struct Route {
  uint32_t index;  // An expert while the routes lie by token, and a token once they are grouped.
  float weight;
};

class Router {
 public:
  explicit Router(const Attributes& attributes);

  size_t experts() const { return experts_; }
  size_t k() const { return k_; }
  bool takes_weights() const { return weighting_ == Weighting::kGiven; }
  size_t TableBytes(size_t tokens) const { return 2 * tokens * k_ * sizeof(Route); }

  // Writes the routes to the start of `table`, ordered by expert and then by token. Returns the
  // index at which each expert's routes end.
  std::vector<size_t> Run(Context& context, const float* logits, const float* weights,
                          size_t tokens, Route* table) const;

 private:
  void Choose(const float* logits, const float* weights, Route* chosen) const;
  template <class Score>
  void TakeLargest(Score score, Route* chosen) const;

  size_t experts_, k_;
  Weighting weighting_;
  bool normalizes_;
};

// Reads the attribute `weighting`.
Weighting ReadWeighting(const Attributes& attributes);

}  // namespace glufuse
