// Chooses the kernels for this processor.
#pragma once

#include <vector>

#include "kernels/gemm/table.h"

// The targets for which CMakeLists.txt compiles every family's kernels. An instruction set that
// only adds a dot product instruction uses the target below it, with its own integer kernels.
#if defined(__aarch64__)
#define GLUFUSE_NATIVE_TARGETS(X, prefix) X(prefix, neon)
#elif defined(GLUFUSE_AVX512)
#define GLUFUSE_NATIVE_TARGETS(X, prefix) X(prefix, baseline) X(prefix, avx2) X(prefix, avx512)
#elif defined(__x86_64__)
#define GLUFUSE_NATIVE_TARGETS(X, prefix) X(prefix, baseline) X(prefix, avx2)
#else
#define GLUFUSE_NATIVE_TARGETS(X, prefix) X(prefix, baseline)
#endif
#ifdef GLUFUSE_PORTABLE16
#define GLUFUSE_TARGETS(X, prefix) GLUFUSE_NATIVE_TARGETS(X, prefix) X(prefix, portable16)
#else
#define GLUFUSE_TARGETS(X, prefix) GLUFUSE_NATIVE_TARGETS(X, prefix)
#endif

#define GLUFUSE_TARGET_NAME(prefix, target) target,
#define GLUFUSE_EXTERN_TABLE(prefix, target) extern const prefix##_table prefix##_##target;
#define GLUFUSE_TABLE_ADDRESS(prefix, target) &prefix##_##target,

// For a family whose kernels/*/<prefix>_kernels.cc defines a Table, this declares the function
// <Table>For(const InstructionSet&).
#define GLUFUSE_DECLARE_KERNELS(Table, prefix)                                              \
  using prefix##_table = Table;                                                             \
  GLUFUSE_TARGETS(GLUFUSE_EXTERN_TABLE, prefix)                                             \
  inline const Table& Table##For(const InstructionSet& set) {                               \
    static const Table* const kTables[] = {GLUFUSE_TARGETS(GLUFUSE_TABLE_ADDRESS, prefix)}; \
    return *kTables[size_t(set.target)];                                                    \
  }

namespace glufuse {

enum class Target { GLUFUSE_TARGETS(GLUFUSE_TARGET_NAME, unused) };

struct InstructionSet {
  const char* name;
  Target target;
  // The kernels of the matrix product, which several families use.
  const FloatKernels* floats;
  const IntegerKernels* integers;
};

// Returns the instruction sets that this processor runs, with the best one last.
const std::vector<InstructionSet>& AvailableInstructionSets();

// Returns the best one, or the one that GLUFUSE_ISA names. Throws if that one does not run here.
const InstructionSet& ChooseInstructionSet();

}  // namespace glufuse
