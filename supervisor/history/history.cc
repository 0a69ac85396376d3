#include "supervisor/history/history.h"

#include <algorithm>
#include <cmath>

#include "base/json_fields.h"

namespace rankrun {
namespace {

constexpr Bytes MemoryPoint::*kColumns[] = {&MemoryPoint::own,        &MemoryPoint::helpers,
                                            &MemoryPoint::shared,     &MemoryPoint::vram,
                                            &MemoryPoint::ram_budget, &MemoryPoint::vram_budget};

}  // namespace

Json ToJson(const MemoryRow& row) {
  Json::Array ranks;
  for (const MemoryPoint& point : row.ranks) {
    Json::Array kib;
    for (const auto column : kColumns) kib.emplace_back(point.*column / kKiB);
    ranks.emplace_back(std::move(kib));
  }
  return Json::Object{{"time", std::round(row.time * 1000) / 1000},
                      {"attempt", row.attempt},
                      {"first_rank", row.first_rank},
                      {"kib", std::move(ranks)}};
}

std::optional<MemoryRow> MemoryRowFromJson(const Json& json) {
  if (!json["time"].number()) return std::nullopt;
  MemoryRow row{*json["time"].number(), Decoded<int>(json["attempt"]),
                std::max(Decoded<int>(json["first_rank"]), 0)};
  for (const Json& kib : json["kib"].items()) {
    MemoryPoint& point = row.ranks.emplace_back();
    for (size_t at = 0; at < std::min(kib.items().size(), std::size(kColumns)); ++at) {
      point.*kColumns[at] = std::max<Bytes>(Decoded<Bytes>(kib.items()[at]), 0) * kKiB;
    }
  }
  return row;
}

void Thin(std::vector<MemoryRow>& rows, size_t most) {
  if (rows.size() <= most) return;
  const auto [first, last] = std::ranges::minmax_element(rows, {}, &MemoryRow::time);
  const double start = first->time;
  const double span = std::max(last->time - start, 1e-3) / static_cast<double>(most - 1);
  std::vector<std::optional<MemoryRow>> spans(most);
  for (MemoryRow& row : rows) {
    std::optional<MemoryRow>& kept =
        spans[std::min(static_cast<size_t>((row.time - start) / span), most - 1)];
    if (!kept || kept->first_rank != row.first_rank || kept->ranks.size() != row.ranks.size()) {
      kept = std::move(row);
      continue;
    }
    for (size_t rank = 0; rank < row.ranks.size(); ++rank) {
      MemoryPoint& point = kept->ranks[rank];
      const Bytes vram = std::max(point.vram, row.ranks[rank].vram);
      if (row.ranks[rank].ram() >= point.ram()) point = row.ranks[rank];
      point.vram = vram;
    }
  }
  rows.clear();
  for (std::optional<MemoryRow>& kept : spans) {
    if (kept) rows.push_back(std::move(*kept));
  }
}

}  // namespace rankrun
