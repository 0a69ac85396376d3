#pragma once

// Turns plain structs into JSON and back, from one list of their members:
//
//   RANKRUN_FIELDS(Placement, node_rank, nodes)
//
// A member that travels under another name is listed as (member, "name"). An enum needs a
// CodesOf(Enum) that pairs each enumerator with its number.
//
// Reading is total: what is missing or of another type keeps its default.

#include <algorithm>
#include <boost/preprocessor/control/iif.hpp>
#include <boost/preprocessor/punctuation/is_begin_parens.hpp>
#include <boost/preprocessor/seq/enum.hpp>
#include <boost/preprocessor/seq/transform.hpp>
#include <boost/preprocessor/stringize.hpp>
#include <boost/preprocessor/tuple/elem.hpp>
#include <boost/preprocessor/variadic/to_seq.hpp>
#include <optional>
#include <tuple>
#include <type_traits>
#include <vector>

#include "base/json.h"
#include "base/units.h"

// NOLINTBEGIN(bugprone-macro-parentheses)
#define RANKRUN_NAMED_(Type, member) std::make_pair(BOOST_PP_STRINGIZE(member), &Type::member)
#define RANKRUN_RENAMED_(Type, pair) \
  std::make_pair(BOOST_PP_TUPLE_ELEM(1, pair), &Type::BOOST_PP_TUPLE_ELEM(0, pair))
#define RANKRUN_FIELD_(unused, Type, field) \
  BOOST_PP_IIF(BOOST_PP_IS_BEGIN_PARENS(field), RANKRUN_RENAMED_, RANKRUN_NAMED_)(Type, field)
#define RANKRUN_FIELDS(Type, ...)                                                              \
  constexpr auto FieldsOf(const Type*) {                                                       \
    return std::make_tuple(BOOST_PP_SEQ_ENUM(                                                  \
        BOOST_PP_SEQ_TRANSFORM(RANKRUN_FIELD_, Type, BOOST_PP_VARIADIC_TO_SEQ(__VA_ARGS__)))); \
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
  } else if constexpr (std::is_enum_v<T>) {
    for (const auto& [enumerator, code] : CodesOf(value)) {
      if (enumerator == value) return code;
    }
    return {};
  } else if constexpr (std::is_integral_v<T>) {
    return static_cast<int64_t>(value);
  } else if constexpr (std::is_same_v<T, Duration>) {
    return ToSeconds(value);
  } else if constexpr (kIsA<T, std::optional>) {
    return value ? Encode(*value) : Json();
  } else if constexpr (kIsA<T, std::vector>) {
    Json::Array items;
    for (const auto& item : value) items.push_back(Encode(item));
    return items;
  } else {
    Json::Object members;
    const auto add = [&](const auto& field) {
      members.emplace_back(field.first, Encode(value.*field.second));
    };
    std::apply([&](const auto&... fields) { (add(fields), ...); }, FieldsOf(&value));
    return members;
  }
}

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
    for (const auto& [enumerator, code] : CodesOf(value)) {
      if (json.integer() == code) value = enumerator;
    }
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
  } else {
    std::apply(
        [&](const auto&... fields) { (Decode(json[fields.first], value.*fields.second), ...); },
        FieldsOf(&value));
  }
}

template <typename T>
T Decoded(const Json& json) {
  T value{};
  Decode(json, value);
  return value;
}

}  // namespace rankrun
