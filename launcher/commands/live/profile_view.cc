#include "launcher/commands/live/profile_view.h"

#include <span>

#include "base/text.h"
#include "launcher/commands/layout.h"
#include "launcher/commands/live/running_jobs.h"
#include "supervisor/report/wording/wording.h"

namespace rankrun {

namespace {

constexpr int kProfileVersion = 1;
constexpr size_t kMostRanksListed = 16;

std::span<const LineShare> TopLines(const std::vector<LineShare>& lines, size_t most) {
  const auto end =
      std::ranges::find_if(lines, [](const LineShare& one) { return one.share < 0.02; });
  return std::span(lines).first(std::min<size_t>(end - lines.begin(), most));
}

std::string SharesTable(const Breakdown& all) {
  std::vector<std::vector<std::string>> rows = {{"RANK"}};
  const auto add = [&](const std::string& name, const Shares& shares) {
    std::vector<std::string>& row = rows.emplace_back(1, name);
    for (const Occupation one : kOccupations) {
      const bool applies =
          one != (all.on_gpu ? Occupation::kCompute : Occupation::kGpu) || all.mean[one] > 0.005;
      row.push_back(applies ? FormatPercent(shares[one]) : "");
    }
  };
  for (const Occupation one : kOccupations) rows[0].push_back(ToUpper(NameOf(one)));
  if (all.ranks.size() > 1) add("all", all.mean);
  for (const auto& [rank, shares] : all.ranks) {
    const bool is_notable = all.bottleneck.ranks.contains(rank) && rows.size() < kMostRanksListed;
    if (all.ranks.size() <= kMostRanksListed || is_notable) add(std::to_string(rank), shares);
  }
  return FormatTable(rows);
}

std::string LinesTable(const char* title, const std::vector<LineShare>& lines) {
  std::string text;
  for (const LineShare& one : TopLines(lines, 6)) {
    const Frame& frame = one.frame;
    const std::string library = LibraryOf(frame.file);
    text += Printable(fmt::format("{:>5}  {} in {}{}", FormatPercent(one.share),
                                  FormatPlace(frame.file, frame.line), frame.function,
                                  !library.empty()       ? " (" + library + ")"
                                  : frame.source.empty() ? ""
                                                         : ": " + frame.source)) +
            "\n";
  }
  return text.empty() ? "" : fmt::format("\n{}\n{}", title, text);
}

Json SharesJson(const Shares& shares) {
  Json::Object json;
  for (const Occupation one : kOccupations) json.emplace_back(NameOf(one), shares[one]);
  return json;
}

Json LinesJson(const std::vector<LineShare>& lines) {
  Json::Array json;
  for (const auto& [frame, share, is_blocked] : TopLines(lines, 20)) {
    json.emplace_back(Json::Object{{"file", frame.file},
                                   {"line", frame.line},
                                   {"function", frame.function},
                                   {"source", frame.source},
                                   {"share", share},
                                   {"is_blocked", is_blocked}});
  }
  return json;
}

}  // namespace

std::string FormatProfile(const JobProfile& profile) {
  const Breakdown& all = profile.breakdown;
  const std::optional<double> rate = all.steps_per_second;
  std::string text = fmt::format("{}\nwatched for {}, {}\n\n{}{}{}\n", Title(profile.job),
                                 FormatDuration(profile.watched),
                                 rate ? "at " + FormatStepRate(*rate) + " steps a second"
                                      : "which held no whole step of an optimizer",
                                 SharesTable(all), LinesTable("The ranks are at:", all.lines),
                                 LinesTable("Batches are made at:", all.batch_lines));
  if (!profile.silent_ranks.empty())
    text += fmt::format("unseen   {} gave no samples\n", RanksNamed(profile.silent_ranks, 6));
  if (all.queued >= 0.2 && !all.bottleneck.lacks_cores)
    text += fmt::format("cores    the ranks were ready to run and had no core {} of the time\n",
                        FormatPercent(all.queued));
  return text + fmt::format("verdict  {}\ntry      {}\n", Printable(VerdictOn(all)), AdviceOn(all));
}

Json ProfileJson(const JobProfile& profile) {
  const Breakdown& all = profile.breakdown;
  const Bottleneck& found = all.bottleneck;
  const std::optional<LineShare> line = found.lacks_cores ? std::nullopt : found.line;
  const Json verdict = Json::Object{
      {"kind", found.lacks_cores ? "cores" : NameOf(found.occupation)},
      {"rank", found.ranks.size() == 1 && !found.lacks_cores ? Json(*found.ranks.begin()) : Json()},
      {"file", line ? Json(line->frame.file) : Json()},
      {"line", line ? Json(line->frame.line) : Json()},
      {"text", VerdictOn(all)},
      {"advice", AdviceOn(all)}};
  Json::Array ranks;
  for (const RankProfile& rank : profile.ranks) {
    ranks.emplace_back(Json::Object{{"rank", rank.id.rank},
                                    {"host", rank.id.host},
                                    {"shares", SharesJson(all.ranks.at(rank.id.rank))},
                                    {"workers", rank.workers},
                                    {"cores", Encode(rank.cores)}});
  }
  return Json::Object{{"version", kProfileVersion},
                      {"id", profile.job.id},
                      {"seconds", ToSeconds(profile.watched)},
                      {"steps_per_second", all.steps_per_second},
                      {"on_gpu", all.on_gpu},
                      {"verdict", verdict},
                      {"shares", SharesJson(all.mean)},
                      {"no_core_share", all.queued},
                      {"lines", LinesJson(all.lines)},
                      {"loader_lines", LinesJson(all.batch_lines)},
                      {"ranks", std::move(ranks)},
                      {"unseen_ranks", Encode(profile.silent_ranks)}};
}

Json SpeedscopeJson(const JobProfile& profile) {
  Json::Array frames;
  Json::Array profiles;
  std::map<std::string_view, int> numbers;
  const auto add = [&](const std::string& name, const FoldedStacks& stacks) {
    Json::Array samples;
    Json::Array weights;
    double total = 0;
    for (const auto& [stack, time] : stacks) {
      Json::Array sample;
      for (const std::string_view frame : Split(stack, '\n')) {
        const std::vector<std::string_view> parts = Split(frame, '\t');
        if (parts.size() != 3) continue;
        const auto [number, is_new] = numbers.try_emplace(frame, frames.size());
        const int line = ToNumber<int>(parts[2]).value_or(0);
        if (is_new)
          frames.emplace_back(
              Json::Object{{"name", fmt::format("{} ({})", parts[0], FormatPlace(parts[1], line))},
                           {"file", std::string(parts[1])},
                           {"line", line}});
        sample.emplace_back(number->second);
      }
      samples.emplace_back(std::move(sample));
      weights.emplace_back(ToSeconds(time));
      total += ToSeconds(time);
    }
    if (!stacks.empty())
      profiles.emplace_back(Json::Object{{"type", "sampled"},
                                         {"name", name},
                                         {"unit", "seconds"},
                                         {"startValue", 0},
                                         {"endValue", total},
                                         {"samples", std::move(samples)},
                                         {"weights", std::move(weights)}});
  };
  for (const RankProfile& rank : profile.ranks) {
    add(fmt::format("rank {}", rank.id.rank), rank.stacks);
    add(fmt::format("rank {}, loader workers", rank.id.rank), rank.worker_stacks);
  }
  return Json::Object{{"$schema", "https://www.speedscope.app/file-format-schema.json"},
                      {"name", profile.job.command},
                      {"shared", Json::Object{{"frames", std::move(frames)}}},
                      {"profiles", std::move(profiles)}};
}

}  // namespace rankrun
