#pragma once

#include <chrono>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "base/result.h"

namespace rankrun {

// CLOCK_MONOTONIC, so instants compare across the processes of one machine.
using Clock = std::chrono::steady_clock;
using Instant = Clock::time_point;
using Duration = Clock::duration;
using namespace std::chrono_literals;

// Signed, so that differences need no care.
using Bytes = int64_t;
inline constexpr Bytes kKiB = 1024;
inline constexpr Bytes kMiB = 1024 * kKiB;
inline constexpr Bytes kGiB = 1024 * kMiB;

double ToSeconds(Duration duration);
Duration FromSeconds(double seconds);
// Seconds since the epoch, by the wall clock.
double UnixTime();

// A finite decimal number such as "1.5" or "2e-3", and nothing else.
std::optional<double> ToDecimal(std::string_view text);
// "30" (seconds), "0.5s", "250ms", "10 min", "2h", "1d". At most a year.
Result<Duration> ParseDuration(std::string_view text);
// "512M", "1.5g", "40GiB", "40 GB": all binary. Only zero may go without a unit.
Result<Bytes> ParseSize(std::string_view text);

// "250 ms", "4.2 s", "3 h 12 min".
std::string FormatDuration(Duration duration);
// "512 MiB", "40.1 GiB".
std::string FormatSize(Bytes size);

}  // namespace rankrun
