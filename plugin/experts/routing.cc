#include "experts/routing.h"

#include <cmath>
#include <numeric>

namespace glufuse {
namespace {

// QMoE does not run an expert whose weight is at most this, even if it is negative.
constexpr float kMinQuantizedWeight = 1e-8f;

}  // namespace

Weighting ReadWeighting(const Attributes& attributes) {
  return Weighting(attributes.OneOf("weighting", {"softmax_of_all", "softmax_of_chosen", "given"}));
}

Router::Router(const Attributes& attributes)
    : experts_(size_t(attributes.Int("experts", 1, kMaxExperts))),
      k_(size_t(attributes.Int("k", 1, int64_t(experts_)))),
      weighting_(ReadWeighting(attributes)),
      normalizes_(attributes.Int("normalize_routing_weights", 0, 1)) {}

// Keeps the k largest scores, in descending order. Of equal ones, the later expert comes first.
template <class Score>
void Router::TakeLargest(Score score, Route* chosen) const {
  for (size_t expert = 0; expert < experts_; ++expert) {
    const float value = score(expert);
    size_t place = std::min(expert, k_);
    for (; place > 0 && !(value < chosen[place - 1].weight); --place) {
      if (place < k_) chosen[place] = chosen[place - 1];
    }
    if (place < k_) chosen[place] = {uint32_t(expert), value};
  }
}

void Router::Choose(const float* logits, const float* weights, Route* chosen) const {
  if (weighting_ == Weighting::kSoftmaxOfAll) {
    const float largest = *std::max_element(logits, logits + experts_);
    float sum = 0;
    for (size_t expert = 0; expert < experts_; ++expert) sum += std::exp(logits[expert] - largest);
    // Logits that differ can round to one probability, which is then a tie.
    const float factor = 1 / sum;
    TakeLargest([=](size_t expert) { return std::exp(logits[expert] - largest) * factor; }, chosen);
  } else {
    TakeLargest([=](size_t expert) { return logits[expert]; }, chosen);
    const float largest = chosen[0].weight;
    for (Route* route = chosen; route != chosen + k_; ++route) {
      route->weight = weights ? weights[route->index] : std::exp(route->weight - largest);
    }
  }
  if (!normalizes_ && weighting_ != Weighting::kSoftmaxOfChosen) return;
  float sum = 0;
  for (size_t i = 0; i < k_; ++i) sum += chosen[i].weight;
  for (size_t i = 0; i < k_; ++i) chosen[i].weight = sum == 0 ? 0 : chosen[i].weight / sum;
}

std::vector<size_t> Router::Run(Context& context, const float* logits, const float* weights,
                                size_t tokens, Route* table) const {
  Route* const by_token = table + tokens * k_;
  ForEachRange(context, tokens, Grain(tokens, 4 * experts_, 1), [&](size_t begin, size_t end) {
    for (size_t token = begin; token < end; ++token) {
      const size_t row = token * experts_;
      Choose(logits + row, weights ? weights + row : nullptr, by_token + token * k_);
    }
  });
  const float min_weight = weighting_ == Weighting::kSoftmaxOfAll ? 0 : kMinQuantizedWeight;
  std::vector<size_t> places(experts_);
  for (size_t i = 0; i < tokens * k_; ++i) {
    places[by_token[i].index] += by_token[i].weight > min_weight;
  }
  std::exclusive_scan(places.begin(), places.end(), places.begin(), size_t{0});
  for (size_t i = 0; i < tokens * k_; ++i) {
    const auto [expert, weight] = by_token[i];
    if (weight > min_weight) table[places[expert]++] = {uint32_t(i / k_), weight};
  }
  return places;
}

}  // namespace glufuse
