cmake_minimum_required(VERSION 3.20)
project(glufuse LANGUAGES CXX)

option(GLUFUSE_WERROR "Treat warnings as errors" OFF)
option(GLUFUSE_SANITIZE "Build with AddressSanitizer and UBSan" OFF)
option(GLUFUSE_TESTING "Build the test driver, and the 16-lane code for any processor" OFF)
set(GLUFUSE_DOTPROD_FLAG -march=armv8.2-a+dotprod CACHE STRING "Enables Arm's dot products")

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
include_directories(${PROJECT_SOURCE_DIR})

# Only explicit FMAs: one that the compiler forms in a loop but not in its tail changes bits.
add_compile_options(-ffp-contract=off -fno-math-errno -Wall -Wextra -Wshadow)
if(GLUFUSE_WERROR)
  add_compile_options(-Werror)
endif()
if(GLUFUSE_SANITIZE)
  add_compile_options(-fsanitize=address,undefined -fno-sanitize-recover=all -g1)
  add_compile_definitions(GLUFUSE_ROLLED)
  add_link_options(-fsanitize=address,undefined)
endif()

add_library(ops OBJECT kernels/dispatch.cc host/host.cc host/options.cc attention/cache.cc
                       attention/driver.cc attention/problem.cc attention/query_tile.cc
                       conv/depthwise.cc conv/direct.cc conv/outlier_guard.cc conv/problem.cc
                       conv/window.cc conv/winograd.cc gemm/driver.cc gemm/epilogues.cc
                       gemm/formats.cc gemm/rows.cc ops/aliasing.cc ops/attention.cc
                       ops/convolution.cc ops/cumsum.cc ops/elementwise.cc ops/embedding.cc
                       ops/group_query.cc ops/linear.cc ops/mlp.cc ops/mlp_aliases.cc ops/op.cc
                       ops/operands.cc ops/pooling.cc ops/projections.cc ops/weights.cc
                       ops/xor_sum.cc)
set(objects ops)
set(all_kinds float integer attention conv)

# Compiles kernels/<kind>_kernels.cc into the table <kind>_<name>, for each of `kinds`.
macro(add_kernels name header kinds)
  foreach(kind ${kinds})
    add_library(${kind}_${name} OBJECT kernels/${kind}_kernels.cc)
    target_compile_options(${kind}_${name} PRIVATE ${ARGN})
    target_compile_definitions(${kind}_${name} PRIVATE GLUFUSE_TABLE=${kind}_${name}
                               GLUFUSE_ISA_HEADER="kernels/isa/${header}.h")
    list(APPEND objects ${kind}_${name})
  endforeach()
endmacro()

if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|arm64|ARM64)$")
  add_kernels(neon neon "${all_kinds}")
  add_kernels(neondot neon integer ${GLUFUSE_DOTPROD_FLAG})
else()
  add_kernels(baseline portable "${all_kinds}")
endif()
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|amd64|AMD64)$")
  # Processors without PREFETCHW take it as a no-op.
  target_compile_options(ops PRIVATE -mprfchw)
  set(avx2 -mavx2 -mfma -mf16c)
  set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  add_kernels(avx2 avx2 "${all_kinds}" ${avx2})
  add_kernels(avx512 avx512 "${all_kinds}" ${avx512})
  add_kernels(avx512vnni avx512 integer ${avx512} -mavx512vnni)
  include(CheckCXXCompilerFlag)
  check_cxx_compiler_flag(-mavxvnni GLUFUSE_HAS_AVXVNNI)
  if(GLUFUSE_HAS_AVXVNNI)
    add_kernels(avx2vnni avx2 integer ${avx2} -mavxvnni)
    target_compile_definitions(ops PRIVATE GLUFUSE_AVXVNNI)
  endif()
endif()

if(GLUFUSE_TESTING AND NOT CMAKE_CROSSCOMPILING)
  add_kernels(portable16 portable "${all_kinds}" -DGLUFUSE_LANES=16 -DGLUFUSE_ROLLED -Wno-psabi)
  target_compile_definitions(ops PRIVATE GLUFUSE_PORTABLE16)
endif()
if(GLUFUSE_TESTING)
  find_package(Threads REQUIRED)
  add_executable(driver testing/driver.cc)
  target_link_libraries(driver PRIVATE ${objects} Threads::Threads)
endif()

add_library(glufuse SHARED ort/entry.cc ort/host.cc ort/shape_inference.cc ort/system.cc)
target_link_libraries(glufuse PRIVATE ${objects})
set_target_properties(glufuse PROPERTIES PREFIX lib NO_SONAME ON)
if(CMAKE_SYSTEM_NAME STREQUAL Linux)
  # ort/system.h says why it is never unloaded.
  target_link_options(glufuse PRIVATE LINKER:-z,nodelete LINKER:-z,defs
                      LINKER:--version-script=${PROJECT_SOURCE_DIR}/ort/exports.map)
endif()
install(PROGRAMS $<TARGET_FILE:glufuse> DESTINATION glufuse)
