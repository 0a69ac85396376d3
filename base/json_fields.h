#pragma once

// Turns plain structs into JSON and back, from one list of their members:
//
//   RANKRUN_FIELDS(Placement, node_rank, nodes)
//
// An enumerator travels as its number, and a OneOf as its index and its value.
//
// Reading is total: what is missing or of another type keeps its default.

#include <algorithm>
#include <boost/preprocessor/seq/for_each.hpp>
#include <boost/preprocessor/stringize.hpp>
#include <boost/preprocessor/variadic/to_seq.hpp>
#include <map>
#include <optional>
#include <set>
#include <type_traits>
#include <vector>

#include "base/json.h"
#include "base/one_of.h"
#include "base/units.h"

// NOLINTBEGIN(bugprone-macro-parentheses)
#define RANKRUN_FIELD_(unused, object, member) visit(BOOST_PP_STRINGIZE(member), object.member);
#define RANKRUN_FIELDS(Type, ...)                                                        \
  void VisitFields(const Type* /*overload*/, auto& object, const auto& visit) {          \
    BOOST_PP_SEQ_FOR_EACH(RANKRUN_FIELD_, object, BOOST_PP_VARIADIC_TO_SEQ(__VA_ARGS__)) \
  }
// NOLINTEND(bugprone-macro-parentheses)

namespace rankrun {

template <typename T, template <typename...> typename Template>
inline constexpr bool kIsA = false;
template <template <typename...> typename Template, typename... Arguments>
inline constexpr bool kIsA<Template<Arguments...>, Template> = true;

template <typename T>
Json Encode(const T& value) {
  if constexpr (std::is_same_v<T, bool> || std::is_same_v<T, double> ||
                std::is_same_v<T, std::string> || std::is_same_v<T, Json>) {
    return value;
  } else if constexpr (std::is_integral_v<T> || std::is_enum_v<T>) {
    return static_cast<int64_t>(value);
  } else if constexpr (std::is_same_v<T, Duration>) {
    return ToSeconds(value);
  } else if constexpr (kIsA<T, std::optional>) {
    return value ? Encode(*value) : Json();
  } else if constexpr (kIsA<T, OneOf>) {
    Json::Array pair = {value.index()};
    value.Visit([&](const auto& one) { pair.push_back(Encode(one)); });
    return pair;
  } else if constexpr (kIsA<T, std::pair>) {
    return Json::Array{Encode(value.first), Encode(value.second)};
  } else if constexpr (std::ranges::range<T>) {
    Json::Array items;
    for (const auto& item : value) items.push_back(Encode(item));
    return items;
  } else if constexpr (std::is_empty_v<T>) {
    return {};
  } else {
    Json::Object members;
    VisitFields(&value, value, [&](const char* name, const auto& field) {
      members.emplace_back(name, Encode(field));
    });
    return members;
  }
}

template <typename T>
T Decoded(const Json& json);

// Numbers are clamped far enough inside their type that a peer's cannot overflow a sum.
template <typename T>
void Decode(const Json& json, T& value) {
  if (json.is_null()) return;
  if constexpr (std::is_same_v<T, Json>) {
    value = json;
  } else if constexpr (std::is_same_v<T, bool>) {
    value = json.boolean().value_or(value);
  } else if constexpr (std::is_same_v<T, double>) {
    value = json.number().value_or(value);
  } else if constexpr (std::is_same_v<T, std::string>) {
    value = json.text().value_or(value);
  } else if constexpr (std::is_enum_v<T>) {
    value = static_cast<T>(std::clamp<int64_t>(json.integer().value_or(0), 0, 255));
  } else if constexpr (std::is_integral_v<T>) {
    constexpr int64_t kMost = int64_t{1} << (sizeof(T) < sizeof(int64_t) ? 30 : 50);
    value = static_cast<T>(std::clamp(json.integer().value_or(0), -kMost, kMost));
  } else if constexpr (std::is_same_v<T, Duration>) {
    value = FromSeconds(std::clamp(json.number().value_or(0), 0.0, 1e9));
  } else if constexpr (kIsA<T, std::optional>) {
    Decode(json, *(value = typename T::value_type()));
  } else if constexpr (kIsA<T, std::vector>) {
    value.clear();
    for (const Json& item : json.items()) Decode(item, value.emplace_back());
  } else if constexpr (kIsA<T, std::set>) {
    for (const Json& item : json.items()) value.insert(Decoded<typename T::key_type>(item));
  } else if constexpr (kIsA<T, std::map>) {
    for (const Json& item : json.items()) {
      if (item.items().size() == 2)
        Decode(item.items()[1], value[Decoded<typename T::key_type>(item.items()[0])]);
    }
  } else if constexpr (kIsA<T, OneOf>) {
    if (json.items().size() != 2) return;
    value =
        T::Make(Decoded<int>(json.items()[0]), [&](auto& one) { Decode(json.items()[1], one); });
  } else if constexpr (!std::is_empty_v<T>) {
    VisitFields(&value, value, [&](const char* name, auto& field) { Decode(json[name], field); });
  }
}

template <typename T>
T Decoded(const Json& json) {
  T value{};
  Decode(json, value);
  return value;
}

}  // namespace rankrun
