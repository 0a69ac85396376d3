#pragma once

#include <fmt/format.h>

#include <cerrno>
#include <cstring>
#include <string>
#include <utility>
#include <variant>

namespace rankrun {

// A failure in words for the user: its cause and, where there is one, the fix.
struct Error {
  std::string message;
  int number = 0;  // errno, if a system call failed
};

template <typename... Args>
Error Fail(fmt::format_string<Args...> format, Args&&... args) {
  return {fmt::format(format, std::forward<Args>(args)...)};
}

// Appends the meaning of errno, so it must directly follow the call that failed.
template <typename... Args>
Error FailWithErrno(fmt::format_string<Args...> format, Args&&... args) {
  const int number = errno;
  return {fmt::format(format, std::forward<Args>(args)...) + ": " + std::strerror(number), number};
}

template <typename T>
class [[nodiscard]] Result {
 public:
  Result(T value) : state_(std::move(value)) {}
  Result(Error error) : state_(std::move(error)) {}

  explicit operator bool() const { return state_.index() == 0; }
  T& operator*() { return std::get<0>(state_); }
  const T& operator*() const { return std::get<0>(state_); }
  T* operator->() { return &**this; }
  const T* operator->() const { return &**this; }
  const Error& error() const { return std::get<1>(state_); }
  T value_or(T fallback) const { return *this ? **this : std::move(fallback); }

 private:
  std::variant<T, Error> state_;
};

using Status = Result<std::monostate>;
inline constexpr std::monostate kOk;

}  // namespace rankrun

#define RANKRUN_TRY(expression)                      \
  do {                                               \
    if (const auto tried_ = (expression); !tried_) { \
      return tried_.error();                         \
    }                                                \
  } while (false)

#define RANKRUN_JOIN_(a, b) a##b
#define RANKRUN_RESULT_AT_(line) RANKRUN_JOIN_(result_, line)
// NOLINTBEGIN(bugprone-macro-parentheses): the target may be a declaration.
#define RANKRUN_ASSIGN(target, expression)                                        \
  auto RANKRUN_RESULT_AT_(__LINE__) = (expression);                               \
  if (!RANKRUN_RESULT_AT_(__LINE__)) return RANKRUN_RESULT_AT_(__LINE__).error(); \
  target = std::move(*RANKRUN_RESULT_AT_(__LINE__))
// NOLINTEND(bugprone-macro-parentheses)
