#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

#include "base/result.h"

namespace rankrun {

// A JSON value. Boost.JSON parses and escapes; this type keeps its headers in one file, and
// makes reading untrusted documents total: what is missing or of another type is simply absent.
class Json {
 public:
  using Array = std::vector<Json>;
  using Object = std::vector<std::pair<std::string, Json>>;

  Json() = default;
  Json(bool value) : value_(value) {}
  Json(int value) : value_(int64_t{value}) {}
  Json(int64_t value) : value_(value) {}
  Json(double value) : value_(value) {}
  Json(const char* value) : value_(std::string(value)) {}
  Json(std::string value) : value_(std::move(value)) {}
  Json(Array value) : value_(std::move(value)) {}
  Json(Object value) : value_(std::move(value)) {}
  Json(const std::vector<std::string>& texts) : value_(Array(texts.begin(), texts.end())) {}
  template <typename T>
  Json(const std::optional<T>& value) : Json(value ? Json(*value) : Json()) {}

  Json(const Json& other);
  Json(Json&& other) noexcept;
  Json& operator=(const Json& other);
  Json& operator=(Json&& other) noexcept;
  ~Json();

  // Accepts a byte order mark. Refuses more than 32 levels of nesting.
  static Result<Json> Parse(std::string_view text);
  // Always valid UTF-8, whatever bytes the strings hold.
  std::string Compact() const;
  std::string Pretty() const;

  const Json& operator[](std::string_view key) const;
  // Adds or replaces a member, and makes this value an object if it is not one.
  void Set(const std::string& key, Json value);

  bool operator==(const Json& other) const;

  bool is_null() const { return value_.index() == 0; }
  std::optional<bool> boolean() const;
  std::optional<int64_t> integer() const;
  std::optional<double> number() const;
  std::optional<std::string> text() const;
  const Array& items() const;
  const Object& members() const;
  std::vector<std::string> texts() const;

 private:
  void Write(std::string& out, int indent) const;

  std::variant<std::monostate, bool, int64_t, double, std::string, Array, Object> value_;
};

}  // namespace rankrun
