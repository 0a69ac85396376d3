// What {fmt} keeps in its library, compiled in. Debian has no static libfmt, and its shared one
// would bring the shared C++ runtime along, which triples the time to start.

#include <fmt/format-inl.h>

FMT_BEGIN_NAMESPACE
namespace detail {
template thousands_sep_result<char> thousands_sep_impl<char>(locale_ref);
template char decimal_point_impl<char>(locale_ref);
}  // namespace detail
FMT_END_NAMESPACE
