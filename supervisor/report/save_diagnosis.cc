#include "supervisor/report/save_diagnosis.h"

#include "base/exit_codes.h"
#include "base/json_fields.h"
#include "base/text.h"
#include "signals/names.h"

namespace rankrun {

namespace {

constexpr const char* kHowToResume =
    "have the script load its last checkpoint when there is one (resume_from_checkpoint in "
    "Trainer, "
    "ckpt_path in Lightning)";

}  // namespace

std::string SaveNews::PathOf(const std::string& name) const {
  return folder + (folder.ends_with('/') ? "" : "/") + name;
}

std::vector<Detail> Describe(const SaveNews& news) {
  const Saves& saves = news.saves;
  std::vector<std::string> torn;
  torn.reserve(saves.torn.size());
  for (const std::string& name : saves.torn) torn.push_back(news.PathOf(name));
  std::vector<Detail> details;
  if (!torn.empty()) {
    details.push_back(
        {"torn",
         fmt::format(
             "{}{}: {}",
             saves.is_short ? "a save ended with less than the one before it, and may be incomplete"
                            : "a save was cut off while these were open",
             news.was_torn_read ? ", and this attempt has read from it" : "", Join(torn, ", "))});
  }
  if (!saves.unsure.empty()) {
    details.push_back({"unsure", fmt::format("{} was written, but nothing showed it to be complete",
                                             news.PathOf(saves.unsure))});
  }
  const char* which = details.empty() ? "" : "whole ";
  const char* damage = !saves.has_overwritten ? ""
                       : details.empty()      ? ", but the job has removed or replaced it since"
                       : torn.empty()         ? ", but the unsure one has written over it"
                                              : ", but the torn one has written over it";
  details.push_back(
      {"saved", news.age
                    ? fmt::format("the last {}save was {} ago: {}{}", which,
                                  FormatDuration(*news.age), news.PathOf(saves.name), damage)
                    : fmt::format("this run has made no {}save under {}", which, news.folder)});
  if (news.was_torn_read)
    details.push_back({"try", "move the torn save out of that folder, and start the job again"});
  return details;
}

Detail DescribeWaitForSave(const std::string& folder, std::optional<Duration> next_in,
                           std::optional<Duration> time_left) {
  if (!next_in)
    return {"recycle", fmt::format("it needs a save under {}, and has seen none yet; the job must "
                                   "save before it reaches its budget",
                                   folder)};
  if (time_left && *next_in > *time_left)
    return {"recycle", fmt::format("the next save is due in about {}, which is too late; save more "
                                   "often, or raise the budget",
                                   FormatDuration(*next_in))};
  return {"recycle", fmt::format("after the last save that fits; the next is due in about {}",
                                 FormatDuration(*next_in))};
}

std::string DescribeNotFurther(const SaveNews& news, Resumption resumption, bool recycles) {
  const std::string last = Printable(news.PathOf(news.saves.name));
  const char* effect = recycles ? ", and will not be recycled again" : "";
  if (resumption == Resumption::kBehind) {
    return fmt::format(
        "the job has loaded a save, but has gone back behind {}, so it gets no further{}; have the "
        "script load its newest save, with its step",
        last, effect);
  }
  return fmt::format("the job has not read {} since it was restarted, so it has not resumed{}; {}",
                     last, effect, kHowToResume);
}

Cause DescribeOverwrite(const SaveNews& news, const std::string& path) {
  return {.kind = CauseKind::kNotResumed,
          .exit_code = kExitLauncherFailed,
          .what = fmt::format("has not resumed, and was stopped before it changed {}",
                              Printable(news.PathOf(path))),
          .details = {{"why",
                       "since it was restarted it has read none of its saves, and this would have "
                       "put an earlier step in the place of one"},
                      {"try", fmt::format("{}; if it resumes from a copy elsewhere, name that "
                                          "folder with --checkpoint-dir",
                                          kHowToResume)}},
          .retry_is_futile = true};
}

std::string DescribeUnwatchedSaves(const std::string& why) {
  return fmt::format(
      "--checkpoint-dir is off, because {}; so nothing waits for a save or guards one, and the job "
      "is not recycled",
      why);
}

std::string DescribeOtherJob(const std::string& folder, const Json& header) {
  return fmt::format(
      "another running job saves in {} too: {} (pid {} on {}); each may write over the other's "
      "saves, or resume from them, so give them a folder each",
      Printable(folder), Quoted(Decoded<std::string>(header["command"])),
      Decoded<int>(header["pid"]), Printable(Decoded<std::string>(header["host"])));
}

std::string DescribeNoHandler(int signal) {
  return fmt::format(
      "no rank handles {} so far, so --recycle-at would restart the job without a save; if the "
      "script saves and resumes by itself, add --checkpoint-dir, or else add a handler",
      SignalName(signal));
}

}  // namespace rankrun
