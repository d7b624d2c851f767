#include "conv/family.h"

#include "conv/winograd.h"

namespace glufuse {

void RegisterConv(Registry& registry) {
  registry.AddPool("Convolution", 48, ConvolutionOp());
  registry.AddPool("CausalConv", 4, CausalConvOp());
  registry.AddPool("GroupNorm", 6, GroupNormOp());
  registry.Add("Reorder", ReorderOp());
  AddPoolingOps(registry);
  registry.AddConstant("conv_max_causal_state", kMaxCausalState);
  registry.AddConstant("conv_max_images", kMaxImages);
  registry.AddConstant("conv_max_upsampling", kMaxUpsampling);
  registry.AddConstant("conv_max_window_side", kMaxSide);
  registry.AddConstant("conv_line_floats", kLineFloats);
  registry.AddConstant("conv_max_norm_bands", kMaxNormBands);
  registry.AddConstant("winograd_tile_pixels", kTileSide * kTileSide);
  registry.AddConstant("winograd_points", kPatchPoints);
  registry.AddConstant("winograd_taps", kFilterSide * kFilterSide);
  registry.AddConstant("winograd_max_tap_groups", kMaxTapGroups);
  registry.AddConstant("winograd_max_shared_bytes", kMaxSharedFilterBytes);
  registry.AddConstant("winograd_max_tiles", kMaxBlockTiles);
}

}  // namespace glufuse
