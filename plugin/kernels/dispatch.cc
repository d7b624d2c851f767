#include "kernels/dispatch.h"

#include <cstdlib>
#include <stdexcept>
#include <string>

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace glufuse {

// CMakeLists.txt defines those of the architecture that it builds for.
extern const FloatKernels float_portable16, float_baseline, float_avx2, float_avx512, float_neon;
extern const IntegerKernels integer_portable16, integer_baseline, integer_avx2, integer_avx2vnni,
    integer_avx512, integer_avx512vnni, integer_neon, integer_neondot;
extern const AttentionKernels attention_portable16, attention_baseline, attention_avx2,
    attention_avx512, attention_neon;
extern const ConvKernels conv_portable16, conv_baseline, conv_avx2, conv_avx512, conv_neon;

namespace {

std::vector<InstructionSet> Detect() {
  std::vector<InstructionSet> sets;
#ifdef GLUFUSE_PORTABLE16
  sets.push_back({"portable16", &float_portable16, &integer_portable16, &attention_portable16,
                  &conv_portable16});
#endif
#if defined(__aarch64__)
  sets.push_back({"neon", &float_neon, &integer_neon, &attention_neon, &conv_neon});
#if defined(__linux__)
  if (!(getauxval(AT_HWCAP) & HWCAP_ASIMDDP)) return sets;
#endif
  sets.push_back({"neondot", &float_neon, &integer_neondot, &attention_neon, &conv_neon});
#else
  sets.push_back(
      {"baseline", &float_baseline, &integer_baseline, &attention_baseline, &conv_baseline});
#endif
#if defined(__x86_64__)
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
  const bool f16c = __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
  if (!f16c || !__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return sets;
  sets.push_back({"avx2", &float_avx2, &integer_avx2, &attention_avx2, &conv_avx2});
#ifdef GLUFUSE_AVXVNNI
  if (__get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) && (eax & bit_AVXVNNI)) {
    sets.push_back({"avx2vnni", &float_avx2, &integer_avx2vnni, &attention_avx2, &conv_avx2});
  }
#endif
  if (!__builtin_cpu_supports("avx512f") || !__builtin_cpu_supports("avx512bw") ||
      !__builtin_cpu_supports("avx512dq") || !__builtin_cpu_supports("avx512vl")) {
    return sets;
  }
  sets.push_back({"avx512", &float_avx512, &integer_avx512, &attention_avx512, &conv_avx512});
  if (__builtin_cpu_supports("avx512vnni")) {
    sets.push_back(
        {"avx512vnni", &float_avx512, &integer_avx512vnni, &attention_avx512, &conv_avx512});
  }
#endif
  return sets;
}

}  // namespace

const std::vector<InstructionSet>& AvailableInstructionSets() {
  static const std::vector<InstructionSet> sets = Detect();
  return sets;
}

const InstructionSet& ChooseInstructionSet() {
  const std::vector<InstructionSet>& sets = AvailableInstructionSets();
  const char* forced = std::getenv("GLUFUSE_ISA");
  if (!forced || !*forced) return sets.back();
  std::string names;
  for (const InstructionSet& set : sets) {
    if (std::string(forced) == set.name) return set;
    names += std::string(names.empty() ? "" : ", ") + set.name;
  }
  throw std::invalid_argument("GLUFUSE_ISA is '" + std::string(forced) +
                              "', but this processor runs only " + names);
}

}  // namespace glufuse
