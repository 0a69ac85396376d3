#include "base/result.h"
#include "base/text.h"
#include "signals/names.h"
#include "supervisor/report/stack_format.h"
#include "supervisor/report/wording/wording.h"

namespace rankrun {

namespace {

constexpr const char* kHowToResume =
    "have the script load its last checkpoint when there is one (resume_from_checkpoint in "
    "Trainer, ckpt_path in Lightning)";

}  // namespace

void Word(const SaveNews& fact, Account& account) {
  const Saves& saves = fact.saves;
  if (fact.clash) Word(*fact.clash, account);
  std::vector<std::string> torn;
  torn.reserve(saves.torn.size());
  for (const std::string& name : saves.torn) torn.push_back(fact.PathOf(name));
  if (!torn.empty()) {
    account.Add(
        "torn",
        fmt::format(
            "{}{}: {}",
            saves.is_short ? "a save ended with less than the one before it, and may be incomplete"
                           : "a save was cut off while these were open",
            fact.was_torn_read ? ", and this attempt has read from it" : "", Join(torn, ", ")));
  }
  if (!saves.unsure.empty())
    account.Add("unsure",
                fact.PathOf(saves.unsure) + " was written, but nothing showed it to be complete");
  const bool are_all_whole = torn.empty() && saves.unsure.empty();
  const char* which = are_all_whole ? "" : "whole ";
  const bool is_renamed = std::ranges::count(saves.torn, saves.main_file) > 0;
  const char* damage = !saves.has_overwritten
                           ? (is_renamed ? ", which the job has renamed since" : "")
                       : saves.has_kept_old ? ", which was kept while it was written over"
                       : are_all_whole      ? ", but the job has removed or replaced it since"
                       : torn.empty()       ? ", but the unsure one has written over it"
                                            : ", but the torn one has written over it";
  account.Add("saved",
              fact.age ? fmt::format("the last {}save was {} ago: {}{}", which,
                                     FormatDuration(*fact.age), fact.PathOf(saves.name), damage)
                       : fmt::format("this run has made no {}save under {}", which, fact.folder));
  if (fact.was_torn_read)
    account.Add("try", "move the torn save out of that folder, and start the job again");
}

void Word(const AwaitedSave& fact, Account& account) {
  const std::string next_in = FormatDuration(fact.next_in.value_or(0s));
  account.Add("recycle",
              !fact.gets_further ? "none, since the job has not gone on from its last save"
              : !fact.next_in ? fmt::format("it needs a save under {}, and has seen none yet; the "
                                            "job must save before it reaches its budget",
                                            fact.folder)
              : fact.time_left && fact.next_in > fact.time_left
                  ? fmt::format("the next save is due in about {}, which is too late; save more "
                                "often, or raise the budget",
                                next_in)
                  : "after the last save that fits; the next is due in about " + next_in);
}

void Word(const FreshSave& fact, Account& account) {
  account.Add("recycle", fmt::format("the job has just saved {}, and restarts now", fact.path));
}

void Word(const SharedWrite& fact, Account& account) {
  if (account.what.empty()) account.what = "has several ranks write one file";
  account.Add("clash", fmt::format("{} wrote {} at the same time, which can leave it damaged; save "
                                   "it on one rank, or give each its own name",
                                   RanksNamed(fact.ranks, 8), fact.path));
}

void Word(const Overwrite& fact, Account& account) {
  account.what = "has not resumed, and was stopped before it changed " + Printable(fact.path);
  account.Add("why",
              "since it was restarted it has read none of its saves, and this would have put an "
              "earlier step in the place of one");
  account.Add(
      "try",
      fmt::format("{}; if it resumes from a copy elsewhere, name that folder with --checkpoint-dir",
                  kHowToResume));
}

std::string Describe(const Overwrite& found) {
  return "the job " + AccountOf({.facts = {found}}).what;
}

std::string Describe(const NotResumed& found) {
  const std::string last = Printable(found.last_save);
  const char* effect = found.recycles ? ", and will not be recycled again" : "";
  if (found.resumption == Resumption::kBehind) {
    return fmt::format(
        "the job has loaded a save, but has gone back behind {}, so it gets no further{}; have the "
        "script load its newest save, with its step",
        last, effect);
  }
  return fmt::format("the job has not read {} since it was restarted, so it has not resumed{}; {}",
                     last, effect, kHowToResume);
}

std::string Describe(const UnkeptSave& found) {
  return fmt::format(
      "the job writes over {}, and --unattended cannot keep the old one meanwhile, since {}; a "
      "kill in mid-save would leave neither",
      Printable(found.path),
      found.lacks_room ? "the disk may have no room for both"
                       : "it has several names or another owner");
}

std::vector<std::string> Describe(const Mending& done, const SaveNews& news) {
  std::vector<std::string> lines;
  std::vector<std::string> names;
  for (const auto& [from, to] : done.set_aside) names.push_back(Printable(news.PathOf(to)));
  if (!names.empty())
    lines.push_back("the torn save is set aside as " + JoinSome(names, names.size()));
  names.clear();
  for (const std::string& path : done.put_back) names.push_back(Printable(news.PathOf(path)));
  if (!names.empty())
    lines.push_back("the save before it is back as " + JoinSome(names, names.size()));
  return lines;
}

std::string Describe(const NoCheckpointHandler& found) {
  return fmt::format(
      "no rank handles {} so far, so --recycle-at would restart the job without a save; if the "
      "script saves and resumes by itself, add --checkpoint-dir, or else add a handler",
      SignalName(found.signal));
}

std::string Describe(const OutlastedCheckpointSignal& found) {
  return "these ranks did not exit after the checkpoint signal:\n" +
         FormatHungStacks(found.stacks, found.is_command);
}

std::string DescribeUnwatchedSaves(const std::string& why) {
  return fmt::format(
      "--checkpoint-dir is off, because {}; so nothing waits for a save or guards one, and the job "
      "is not recycled",
      why);
}

std::string DescribeUnsharedSave(const std::string& path, const std::string& host) {
  return fmt::format(
      "the job's last save, {}, is missing on {}, so that folder is not shared; unless the ranks "
      "that have it send it on, those here start from step 0, so save to a shared disk",
      path, host);
}

std::string DescribeOtherJob(const std::string& folder, const Json& header) {
  return fmt::format(
      "another running job saves in {} too: {} (pid {} on {}); each may write over the other's "
      "saves, or resume from them, so give them a folder each",
      Printable(folder), Quoted(Decoded<std::string>(header["command"])),
      Decoded<int>(header["pid"]), Printable(Decoded<std::string>(header["host"])));
}

}  // namespace rankrun
