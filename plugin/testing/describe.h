// The facts that the Python package repeats, so that a test can compare the two.
#pragma once

#include <string>

namespace glufuse {

// Returns the ops, pools, activations, formats and constants as one JSON object.
std::string DescribeLibrary();

}  // namespace glufuse
