// Presents the attributes of a stored node in the form that a current kernel reads.
#pragma once

#include <map>
#include <set>

#include "host/op.h"

namespace glufuse {

// Its keys are the current names of attributes.
struct Translation {
  // The values that follow from the op's name.
  std::map<std::string, int64_t> ints = {};
  std::map<std::string, std::string> strings = {};
  // The integers that are stored under another name.
  std::map<std::string, std::string> renamed_ints = {};
  // The integers that are stored as int64 tensors.
  std::set<std::string> tensor_ints = {};
  // The activations' names, indexed by the code that the tensor `activation` holds.
  std::vector<std::string> activation_codes = {};
};

// Returns the op, changed to see each node through the translation.
OpDefinition Translated(const OpDefinition& op, const Translation& translation);

}  // namespace glufuse
