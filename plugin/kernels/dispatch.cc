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

#if defined(__x86_64__)
struct Features {
  bool avx2, avx_vnni, avx512, avx512_vnni;
};

// Not every target's runtime has __builtin_cpu_supports.
Features ReadFeatures() {
  const auto has_all = [](unsigned bits, unsigned wanted) { return (bits & wanted) == wanted; };
  unsigned eax, ebx, ecx, edx;
  if (!__get_cpuid(1, &eax, &ebx, &ecx, &edx)) return {};
  if (!has_all(ecx, bit_OSXSAVE | bit_AVX | bit_FMA | bit_F16C)) return {};
  // Which registers the operating system saves.
  constexpr unsigned kYmm = 0x06, kZmmAndMasks = 0xe0;
  unsigned saved;
  __asm__ volatile("xgetbv" : "=a"(saved), "=d"(edx) : "c"(0));
  if (!has_all(saved, kYmm) || !__get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx)) return {};
  Features has = {};
  has.avx2 = ebx & bit_AVX2;
  has.avx512 = has_all(saved, kZmmAndMasks) &&
               has_all(ebx, bit_AVX512F | bit_AVX512BW | bit_AVX512DQ | bit_AVX512VL);
  has.avx512_vnni = ecx & bit_AVX512VNNI;
#ifdef GLUFUSE_AVXVNNI
  has.avx_vnni = __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) && (eax & bit_AVXVNNI);
#endif
  return has;
}
#endif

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
  const Features has = ReadFeatures();
  if (!has.avx2) return sets;
  sets.push_back({"avx2", &float_avx2, &integer_avx2, &attention_avx2, &conv_avx2});
#ifdef GLUFUSE_AVXVNNI
  if (has.avx_vnni) {
    sets.push_back({"avx2vnni", &float_avx2, &integer_avx2vnni, &attention_avx2, &conv_avx2});
  }
#endif
  if (!has.avx512) return sets;
  sets.push_back({"avx512", &float_avx512, &integer_avx512, &attention_avx512, &conv_avx512});
  if (has.avx512_vnni) {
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
