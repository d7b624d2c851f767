// Measures what bounds the kernels on this machine: memory bandwidth, and the peak rates of
// float32 FMAs and of 8-bit dot products. benchmarks/harness.py compiles it for the host.
#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <thread>
#include <vector>

#include "kernels/simd.h"

namespace glufuse {
namespace {

// Returns the units of work per second in the best of several tries, when every thread does `units`
// of it.
template <class Work>
double Rate(size_t threads, double units, Work work) {
  double best = 0;
  for (int attempt = 0; attempt < 9; ++attempt) {
    const auto start = std::chrono::steady_clock::now();
    std::vector<std::thread> pool;
    for (size_t thread = 0; thread < threads; ++thread) pool.emplace_back(work, thread);
    for (std::thread& thread : pool) thread.join();
    const std::chrono::duration<double> took = std::chrono::steady_clock::now() - start;
    best = std::max(best, double(threads) * units / took.count());
  }
  return best;
}

template <class Vector>
void Keep(Vector value) {
  volatile Vector sink = value;
  (void)sink;
}

// Returns the best bandwidth of reading one to four streams at once, with prefetching.
double Bandwidth(size_t threads) {
  constexpr size_t kBytes = 384 << 20, kAhead = 2048;
  const std::vector<char> memory(threads * kBytes + kCacheLine, 1);
  const char* base = memory.data() + -reinterpret_cast<uintptr_t>(memory.data()) % kCacheLine;
  double best = 0;
  for (size_t streams = 1; streams <= 4; ++streams) {
    best = std::max(best, Rate(threads, kBytes, [&](size_t thread) {
                      Words sum = {};
                      const size_t length = kBytes / streams;
                      for (size_t i = 0; i < length; i += kCacheLine) {
                        for (size_t stream = 0; stream < streams; ++stream) {
                          const char* line = base + thread * kBytes + stream * length + i;
                          Prefetch<2>(reinterpret_cast<uintptr_t>(line) + kAhead);
                          sum += Load<Words>(line);
                        }
                      }
                      Keep(sum);
                    }));
  }
  return best;
}

template <class Vector, class Step>
double Peak(size_t threads, size_t operations_per_lane, Step step) {
  constexpr size_t kChains = 12, kSteps = 20'000'000;
  return Rate(threads, double(kChains * kSteps * kLanes * operations_per_lane), [&](size_t thread) {
    Vector sums[kChains], operand = Vector{} + short(thread + 1);
    for (size_t chain = 0; chain < kChains; ++chain) sums[chain] = Vector{} + short(chain);
    for (size_t i = 0; i < kSteps; ++i) {
      GLUFUSE_UNROLL
      for (size_t chain = 0; chain < kChains; ++chain) sums[chain] = step(sums[chain], operand);
    }
    for (const Vector& sum : sums) Keep(sum);
  });
}

}  // namespace
}  // namespace glufuse

int main(int argc, char** argv) {
  using namespace glufuse;
  const size_t threads = argc > 1 ? std::strtoul(argv[1], nullptr, 10) : 1;
  const double floats =
      Peak<Floats>(threads, 2, [](Floats sum, Floats x) { return Fma(x, x, sum); });
  const double integers =
      Peak<Ints>(threads, 8, [](Ints sum, Ints x) { return Dot(sum, (Words)x, x); });
  std::printf("%g %g %g\n", Bandwidth(threads), floats, integers);
}
