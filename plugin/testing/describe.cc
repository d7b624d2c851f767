#include "testing/describe.h"

#include "gemm/formats.h"
#include "host/registry.h"
#include "kernels/activations.h"

namespace glufuse {
namespace {

using Items = std::vector<std::string>;

// No name needs escaping.
std::string Quote(const std::string& text) { return '"' + text + '"'; }
std::string Member(const std::string& key, const std::string& value) {
  return Quote(key) + ": " + value;
}

std::string Join(const Items& items) {
  std::string text;
  for (const std::string& item : items) text += (text.empty() ? "" : ", ") + item;
  return text;
}
std::string Array(const Items& items) { return '[' + Join(items) + ']'; }
std::string Object(const Items& members) { return '{' + Join(members) + '}'; }

std::string DescribeNumbers(const Registry::Numbers& numbers) {
  Items members;
  for (const auto& [name, value] : numbers) members.push_back(Member(name, std::to_string(value)));
  return Object(members);
}

std::string DescribeActivation(const ActivationInfo& info) {
  Items parameters;
  for (const char* parameter : info.parameters) {
    if (parameter) parameters.push_back(Quote(parameter));
  }
  return Object({Member("name", Quote(info.name)), Member("parameters", Array(parameters)),
                 Member("glu", *info.glu ? Quote(info.glu) : "null"),
                 Member("needs_value", info.needs_value ? "true" : "false"),
                 Member("scratch_per_element", std::to_string(info.scratch_per_element))});
}

}  // namespace

std::string DescribeLibrary() {
  const Registry& registry = Registry::Get();
  Items ops, legacy_ops, activations, formats;
  for (const NamedOp& op : registry.ops()) {
    ops.push_back(Quote(op.name));
    if (op.family == std::string("Legacy")) legacy_ops.push_back(Quote(op.name));
  }
  for (const ActivationInfo& info : kActivations) activations.push_back(DescribeActivation(info));
  for (const Format& format : AllFormats()) formats.push_back(Quote(format.name));
  return Object({Member("ops", Array(ops)), Member("legacy_ops", Array(legacy_ops)),
                 Member("pools", DescribeNumbers(registry.pools())),
                 Member("activations", Array(activations)), Member("formats", Array(formats)),
                 Member("constants", DescribeNumbers(registry.constants()))});
}

}  // namespace glufuse
