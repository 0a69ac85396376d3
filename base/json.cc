#include "base/json.h"

#include <boost/json.hpp>
#include <boost/json/src.hpp>
#include <cmath>

#include "base/text.h"

namespace rankrun {
namespace {

constexpr int kOnOneLine = -1;

Json FromBoost(const boost::json::value& value) {
  if (const auto* object = value.if_object()) {
    Json::Object members;
    for (const auto& member : *object) {
      members.emplace_back(std::string(member.key()), FromBoost(member.value()));
    }
    return members;
  }
  if (const auto* array = value.if_array()) {
    Json::Array items;
    for (const auto& item : *array) items.push_back(FromBoost(item));
    return items;
  }
  if (const auto* text = value.if_string()) return std::string(text->data(), text->size());
  if (const auto* truth = value.if_bool()) return *truth;
  if (const auto* integer = value.if_int64()) return *integer;
  if (value.is_number()) return value.to_number<double>();
  return {};
}

std::string Escaped(std::string_view text) {
  return EscapeUnicodeControls(boost::json::serialize(boost::json::string(ToValidUtf8(text))));
}

void BreakLine(std::string& out, int indent) {
  if (indent != kOnOneLine) out.append("\n").append(indent, ' ');
}

}  // namespace

Json::Json(const Json& other) = default;
Json::Json(Json&& other) noexcept = default;
Json& Json::operator=(const Json& other) = default;
Json& Json::operator=(Json&& other) noexcept = default;
Json::~Json() = default;

bool Json::operator==(const Json& other) const { return value_ == other.value_; }

Result<Json> Json::Parse(std::string_view text) {
  if (text.starts_with("\xef\xbb\xbf")) text.remove_prefix(3);
  boost::system::error_code error;
  const boost::json::value value = boost::json::parse({text.data(), text.size()}, error);
  if (error) return Fail("not JSON ({})", error.message());
  return FromBoost(value);
}

std::string Json::Compact() const {
  std::string out;
  Write(out, kOnOneLine);
  return out;
}

std::string Json::Pretty() const {
  std::string out;
  Write(out, 0);
  return out + "\n";
}

void Json::Write(std::string& out, int indent) const {
  const int inner = indent == kOnOneLine ? kOnOneLine : indent + 2;
  const auto write_list = [&](char open, char close, const auto& list, const auto& write_one) {
    out += open;
    for (const auto& element : list) {
      if (&element != list.data()) out += ',';
      BreakLine(out, inner);
      write_one(element);
    }
    if (!list.empty()) BreakLine(out, indent);
    out += close;
  };
  if (const auto* object = std::get_if<Object>(&value_)) {
    write_list('{', '}', *object, [&](const auto& member) {
      out += Escaped(member.first) + (indent == kOnOneLine ? ":" : ": ");
      member.second.Write(out, inner);
    });
  } else if (const auto* array = std::get_if<Array>(&value_)) {
    write_list('[', ']', *array, [&](const Json& item) { item.Write(out, inner); });
  } else if (const auto* string = std::get_if<std::string>(&value_)) {
    out += Escaped(*string);
  } else if (const auto truth = boolean()) {
    out += *truth ? "true" : "false";
  } else if (const auto whole = integer()) {
    out += std::to_string(*whole);
  } else if (const auto real = number(); real && std::isfinite(*real)) {
    out += fmt::format("{}", *real);
  } else {
    out += "null";
  }
}

const Json& Json::operator[](std::string_view key) const {
  static const Json kAbsent;
  if (const auto* object = std::get_if<Object>(&value_)) {
    for (const auto& [name, value] : *object) {
      if (name == key) return value;
    }
  }
  return kAbsent;
}

void Json::Set(const std::string& key, Json value) {
  if (!std::holds_alternative<Object>(value_)) value_ = Object();
  auto& object = std::get<Object>(value_);
  for (auto& member : object) {
    if (member.first == key) {
      member.second = std::move(value);
      return;
    }
  }
  object.emplace_back(key, std::move(value));
}

std::optional<bool> Json::boolean() const {
  if (const auto* truth = std::get_if<bool>(&value_)) return *truth;
  return std::nullopt;
}

std::optional<int64_t> Json::integer() const {
  if (const auto* whole = std::get_if<int64_t>(&value_)) return *whole;
  return std::nullopt;
}

std::optional<double> Json::number() const {
  if (const auto* real = std::get_if<double>(&value_)) return *real;
  if (const auto whole = integer()) return static_cast<double>(*whole);
  return std::nullopt;
}

std::optional<std::string> Json::text() const {
  if (const auto* string = std::get_if<std::string>(&value_)) return *string;
  return std::nullopt;
}

const Json::Array& Json::items() const {
  static const Array kNone;
  const auto* array = std::get_if<Array>(&value_);
  return array != nullptr ? *array : kNone;
}

const Json::Object& Json::members() const {
  static const Object kNone;
  const auto* object = std::get_if<Object>(&value_);
  return object != nullptr ? *object : kNone;
}

std::vector<std::string> Json::texts() const {
  std::vector<std::string> texts;
  for (const Json& item : items()) {
    if (auto text = item.text()) texts.push_back(std::move(*text));
  }
  return texts;
}

}  // namespace rankrun
