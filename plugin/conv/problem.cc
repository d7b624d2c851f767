#include "conv/problem.h"

namespace glufuse {

ImageSlice ImageSlice::Of(const Tensor& tensor) {
  if (tensor.shape.size() != 4) {
    Fail("an input has the shape " + Describe(tensor.shape) + ", but needs rank 4");
  }
  const size_t channels = size_t(tensor.shape[3]), line = size_t(tensor.shape[2]) * channels;
  const size_t image = tensor.shape[0] == 1 ? 0 : size_t(tensor.shape[1]) * line;
  return {static_cast<const float*>(tensor.data), channels, channels, line, image};
}

}  // namespace glufuse
