#include "attention/sliding_cache.h"

#include <cstring>

#include "host/workers.h"

namespace glufuse {
namespace {

class SlidingCache {
 public:
  SlidingCache(Context& context, const AttentionDriver& driver, const AttentionProblem& problem,
               const Cache (&caches)[2])
      : context_(context),
        driver_(driver),
        problem_(problem),
        caches_(caches),
        capacity_(caches[0].present.positions),
        window_(problem.visibility.window),
        tokens_(problem.query.positions),
        row_bytes_(caches[0].present.head_dim * SizeOf(caches[0].present.type)) {}

  void Run() const {
    const size_t batches = problem_.query.batches;
    bool all_fit = true;
    for (size_t batch = 0; batch < batches; ++batch) all_fit &= Fits(batch);
    // Each entry would read its own columns of a bias.
    if (all_fit && !problem_.bias.data) return RunInCache({0, batches});
    for (size_t batch = 0; batch < batches; ++batch) {
      Fits(batch) ? RunInCache({batch, batch + 1}) : RunStaged(batch);
    }
  }

 private:
  // Returns the position in the cache's first row, once a sequence has `length` tokens. A full
  // cache evicts all that the next token does not need.
  size_t Oldest(size_t length) const {
    return length <= capacity_ ? 0 : RoundUp(length - capacity_, capacity_ - window_ + 1);
  }
  size_t FirstSeenBy(size_t position) const {
    return position + 1 - std::min(position + 1, window_);
  }
  size_t LengthBefore(size_t batch) const { return problem_.visibility.Length(batch) - tokens_; }
  // Whether the cache still holds every key that the step reads, once the step has ended.
  bool Fits(size_t batch) const {
    return Oldest(LengthBefore(batch) + tokens_) <= FirstSeenBy(LengthBefore(batch));
  }

  // Calls body(cache index, batch, head) on each head of both caches.
  template <class Body>
  void ForEachHead(Span batches, size_t rows, Body body) const {
    const size_t heads = caches_[0].present.heads,
                 items = 2 * heads * (batches.end - batches.begin);
    const size_t cost = rows * caches_[0].present.head_dim / kAdditionsPerElement;
    ForEachRange(context_, items, Grain(items, cost, 1), [&](size_t begin, size_t end) {
      for (size_t item = begin; item < end; ++item)
        body(item % 2, batches.begin + item / 2 / heads, item / 2 % heads);
    });
  }

  // Moves the rows that a sequence keeps as it grows from `before` to `after` tokens to the front
  // of the present. Returns their number.
  size_t Slide(const HeadsView& from, const HeadsView& present, size_t batch, size_t head,
               size_t before, size_t after) const {
    const size_t kept = before - std::min(before, Oldest(after));
    const size_t evicted = Oldest(after) - Oldest(before);
    const bool is_in_place = from.data == present.data;
    if (kept && (evicted || !is_in_place)) {
      std::memmove(present.At(batch, head, 0), from.At(batch, head, evicted), kept * row_bytes_);
    }
    if (!is_in_place && kept < capacity_)
      std::memset(present.At(batch, head, kept), 0, (capacity_ - kept) * row_bytes_);
    return kept;
  }

  void RunInCache(Span batches) const {
    std::vector<int32_t> last_keys;
    bool moves = !caches_[0].is_in_place() || !caches_[1].is_in_place();
    for (size_t batch = batches.begin; batch < batches.end; ++batch) {
      const size_t before = LengthBefore(batch), oldest = Oldest(before + tokens_);
      last_keys.push_back(int32_t(before + tokens_ - oldest - 1));
      moves |= oldest != Oldest(before);
    }
    ForEachHead(batches, moves ? capacity_ : 0, [&](size_t i, size_t batch, size_t head) {
      Slide(caches_[i].past, caches_[i].present, batch, head, LengthBefore(batch),
            LengthBefore(batch) + tokens_);
    });
    const HeadsView buffers[2] = {caches_[0].present.Batches(batches),
                                  caches_[1].present.Batches(batches)};
    Attend(batches, {0, tokens_}, Oldest(LengthBefore(batches.begin) + tokens_), buffers, buffers,
           last_keys);
  }

  void RunStaged(size_t batch) const {
    const HeadsView& present = caches_[0].present;
    const size_t rows =
        std::min(problem_.visibility.Length(batch), window_ - 1 + std::min(tokens_, kStagedTokens));
    const size_t bytes = present.heads * rows * row_bytes_;
    driver_.RequireSharedBytes(2 * bytes);
    Scratch staging(context_, 2 * bytes);
    HeadsView staged[2], current[2] = {caches_[0].past, caches_[1].past};
    for (size_t token = 0; token < tokens_; token += kStagedTokens) {
      const Span piece = {token, std::min(token + kStagedTokens, tokens_)};
      const size_t before = LengthBefore(batch) + piece.begin,
                   after = LengthBefore(batch) + piece.end;
      const size_t first = FirstSeenBy(before);
      const Shape shape = {1, int64_t(present.heads), int64_t(after - first),
                           int64_t(present.head_dim)};
      HeadsView pasts[2];
      for (const size_t i : {0, 1}) {
        staged[i] = ViewOf(present.type, Offset(staging.floats(), i * bytes), shape);
        pasts[i] =
            current[i].Batches({batch, batch + 1}).Positions({first - Oldest(before), capacity_});
      }
      Attend({batch, batch + 1}, piece, first, pasts, staged, {int32_t(after - first - 1)});
      ForEachHead({batch, batch + 1}, capacity_, [&](size_t i, size_t, size_t head) {
        const size_t kept = Slide(current[i], caches_[i].present, batch, head, before, after);
        const size_t next = Oldest(after) + kept;
        std::memcpy(caches_[i].present.At(batch, head, kept), staged[i].At(0, head, next - first),
                    (after - next) * row_bytes_);
      });
      for (const size_t i : {0, 1}) current[i] = caches_[i].present;
    }
  }

  // Runs some tokens of some batch entries on buffers whose first row is the position `first`.
  void Attend(Span batches, Span tokens, size_t first, const HeadsView (&pasts)[2],
              const HeadsView (&presents)[2], const std::vector<int32_t>& last_keys) const {
    const auto part_of = [&](const HeadsView& view) {
      return view.Batches(batches).Positions(tokens);
    };
    AttentionProblem part = problem_;
    part.query = part_of(part.query);
    part.result = part_of(part.result);
    if (part.bias.data) {
      part.bias = part_of(part.bias);
      part.bias.data += first * sizeof(float);
    }
    part.key = presents[0];
    part.value = presents[1];
    part.visibility.queries = part.query.positions;
    part.visibility.last_keys = last_keys.data();
    part.visibility.keys = size_t(*std::max_element(last_keys.begin(), last_keys.end())) + 1;
    Cache caches[2] = {caches_[0], caches_[1]};
    for (const size_t i : {0, 1}) {
      caches[i].past = pasts[i];
      caches[i].appended = part_of(caches[i].appended);
      caches[i].present = presents[i];
      caches[i].last_keys = last_keys.data();
    }
    for (HeadTransform* transform : {&part.query_transform, &caches[0].transform}) {
      transform->first_batch = batches.begin;
      transform->first_token = tokens.begin;
    }
    driver_.Run(context_, part, &caches);
  }

  Context& context_;
  const AttentionDriver& driver_;
  const AttentionProblem& problem_;
  const Cache (&caches_)[2];
  size_t capacity_, window_, tokens_, row_bytes_;
};

}  // namespace

void AttendWithSlidingCache(Context& context, const AttentionDriver& driver,
                            const AttentionProblem& problem, const Cache (&caches)[2]) {
  if (problem.query.batches) SlidingCache(context, driver, problem, caches).Run();
}

}  // namespace glufuse
