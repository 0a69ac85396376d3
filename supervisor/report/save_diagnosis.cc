#include "supervisor/report/save_diagnosis.h"

#include "base/text.h"
#include "signals/names.h"

namespace rankrun {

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
  const char* which = torn.empty() ? "" : "whole ";
  details.push_back(
      {"saved",
       news.age ? fmt::format("the last {}save was {} ago: {}{}", which, FormatDuration(*news.age),
                              news.PathOf(saves.name),
                              saves.has_overwritten ? ", but the torn one has written over it" : "")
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

std::string DescribeNoResume(const std::string& folder) {
  return fmt::format(
      "the job has read nothing under {} since it was recycled, so it has not resumed, and will "
      "not be recycled again; have the script load its last checkpoint (resume_from_checkpoint in "
      "Trainer, ckpt_path in Lightning)",
      Printable(folder));
}

std::string DescribeNoHandler(int signal) {
  return fmt::format(
      "no rank handles {} so far, so --recycle-at would restart the job without a save; if the "
      "script saves and resumes by itself, add --checkpoint-dir, or else add a handler",
      SignalName(signal));
}

}  // namespace rankrun
