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

// Only the tables of the architecture that is being built are defined.
extern const FloatKernels float_portable16, float_baseline, float_avx2, float_avx512, float_neon;
extern const IntegerKernels integer_portable16, integer_baseline, integer_avx2, integer_avx2vnni,
    integer_avx512, integer_avx512vnni, integer_neon, integer_neondot;

namespace {

#if defined(__x86_64__)
struct Features {
  bool avx2, avx_vnni, avx512, avx512_vnni;
};

// This reads CPUID itself, because not every platform's runtime has __builtin_cpu_supports.
Features ReadFeatures() {
  const auto has_all = [](unsigned bits, unsigned wanted) { return (bits & wanted) == wanted; };
  unsigned eax, ebx, ecx, edx;
  if (!__get_cpuid(1, &eax, &ebx, &ecx, &edx)) return {};
  if (!has_all(ecx, bit_OSXSAVE | bit_AVX | bit_FMA | bit_F16C)) return {};
  // XGETBV tells which registers the operating system saves on a context switch.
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
  sets.push_back({"portable16", Target::portable16, &float_portable16, &integer_portable16});
#endif
#if defined(__aarch64__)
  sets.push_back({"neon", Target::neon, &float_neon, &integer_neon});
#if defined(__linux__)
  if (!(getauxval(AT_HWCAP) & HWCAP_ASIMDDP)) return sets;
#endif
  sets.push_back({"neondot", Target::neon, &float_neon, &integer_neondot});
#else
  sets.push_back({"baseline", Target::baseline, &float_baseline, &integer_baseline});
#endif
#if defined(__x86_64__)
  const Features has = ReadFeatures();
  if (!has.avx2) return sets;
  sets.push_back({"avx2", Target::avx2, &float_avx2, &integer_avx2});
#ifdef GLUFUSE_AVXVNNI
  if (has.avx_vnni) {
    sets.push_back({"avx2vnni", Target::avx2, &float_avx2, &integer_avx2vnni});
  }
#endif
#ifdef GLUFUSE_AVX512
  if (!has.avx512) return sets;
  sets.push_back({"avx512", Target::avx512, &float_avx512, &integer_avx512});
  if (has.avx512_vnni) {
    sets.push_back({"avx512vnni", Target::avx512, &float_avx512, &integer_avx512vnni});
  }
#endif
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
