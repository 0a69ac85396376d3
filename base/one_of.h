#pragma once

#include <concepts>
#include <utility>

#include <memory>
#include <variant>

namespace rankrun {

// As std::variant, but for many large types, whose copying and destruction that would compile anew
// wherever it is used. Its value never changes, and copies share it. It may be empty.
template <typename... Types>
class OneOf {
 public:
  OneOf() = default;
  template <typename T>
  requires(std::same_as<T, Types> || ...) OneOf(T value)
      : value_(std::make_shared<T>(std::move(value))), index_(IndexOf<T>()) {}

  // The type with that index, as `fill` leaves it.
  static OneOf Make(int index, const auto& fill) {
    OneOf made;
    const auto make = [&](auto value) {
      fill(value);
      made = std::move(value);
    };
    ((index == IndexOf<Types>() ? make(Types()) : void()), ...);
    return made;
  }

  int index() const { return index_; }
  template <typename T>
  const T* Get() const {
    static_assert((std::same_as<T, Types> || ...));
    return index_ == IndexOf<T>() ? static_cast<const T*>(value_.get()) : nullptr;
  }
  void Visit(const auto& visit) const {
    ((Get<Types>() != nullptr ? (void)visit(*Get<Types>()) : void()), ...);
  }

 private:
  template <typename T>
  static consteval int IndexOf() {
    int index = 0;
    (void)((std::same_as<T, Types> || (++index, false)) || ...);
    return index;
  }

  std::shared_ptr<const void> value_;
  int index_ = -1;
};

}  // namespace rankrun
