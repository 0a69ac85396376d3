#include "base/json.h"
#include "base/text.h"
#include "launcher/job_file/job_file.h"

namespace rankrun {
namespace {

const std::vector<std::string> kScalarTypes = {"string", "number", "boolean"};

Json SchemaOf(const Option& option) {
  Json schema = Json::Object{{"description", std::string(option.help)}};
  const Json scalar = Json::Object{{"type", kScalarTypes}};
  if (option.is_switch()) {
    schema.Set("enum", Json::Array{true, false, "yes", "no", "on", "off", 1, 0});
    return schema;
  }
  if (!option.Choices().empty()) {
    schema.Set("enum", option.Choices());
    return schema;
  }
  std::vector<std::string> types = {"string", "number"};
  if (option.Has(Option::kList)) types.emplace_back("array");
  if (option.Has(Option::kMap)) types.emplace_back("object");
  schema.Set("type", types);
  if (option.Has(Option::kList)) schema.Set("items", scalar);
  if (option.Has(Option::kMap)) schema.Set("additionalProperties", scalar);
  return schema;
}

}  // namespace

std::string JobFileSchema() {
  const Json scalar = Json::Object{{"type", kScalarTypes}};
  const auto same_as = [](const std::string& key) {
    return Json::Object{{"$ref", "#/properties/" + key}};
  };
  Json properties = Json::Object{
      {"version",
       Json::Object{{"description", "Of the file's format"}, {"const", kJobFileVersion}}},
      {"script",
       Json::Object{{"description", "The script, module or program"}, {"type", "string"}}},
      {"args",
       Json::Object{{"description", "Its arguments"}, {"type", "array"}, {"items", scalar}}},
      {"arguments", same_as("args")},
      {"env", Json::Object{{"description", "Variables for the ranks"},
                           {"type", "object"},
                           {"additionalProperties", scalar}}},
      {"environment", same_as("env")}};
  for (const Option& option : AllOptions()) {
    if (option.Has(Option::kNotInFiles)) continue;
    const std::string name(option.name);
    properties.Set(name, SchemaOf(option));
    if (Contains(name, "-")) properties.Set(ReplaceAll(name, "-", "_"), same_as(name));
  }
  return Json(Json::Object{{"$schema", "http://json-schema.org/draft-07/schema#"},
                           {"title", "A rankrun job file"},
                           {"type", "object"},
                           {"properties", properties},
                           {"patternProperties", Json::Object{{"^(x-|\\$schema$)", true}}},
                           {"additionalProperties", false}})
      .Pretty();
}

}  // namespace rankrun
