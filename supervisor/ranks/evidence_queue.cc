#include "supervisor/ranks/evidence_queue.h"

#include "base/files.h"

namespace rankrun {

namespace {

constexpr Duration kPatienceWithFiles = 5s;

struct Reading {
  event::RankExited exited;
  bool has_error_file = false;
};

}  // namespace

void EvidenceQueue::Add(Event event) {
  events_.push_back(std::move(event));
  if (events_.size() == 1) PassOn();
}

void EvidenceQueue::PassOn() {
  for (; !events_.empty(); events_.pop_front()) {
    const auto* exited = std::get_if<event::RankExited>(&events_.front());
    if (exited != nullptr && !exited->status.ok())
      return handlers_.ask_agents(*exited,
                                  [this](const event::RankExited& known) { ReadFiles(known); });
    handlers_.ready(events_.front(), false);
  }
}

void EvidenceQueue::ReadFiles(const event::RankExited& exited) {
  if (is_disk_stuck_) return Finish(exited, false);
  background_.Run<Reading>(
      kPatienceWithFiles,
      [reading = Reading{exited}, files = handlers_.files_of(exited.rank)]() mutable {
        GatherEvidence(files, reading.exited);
        reading.has_error_file = Exists(files.error_file);
        return reading;
      },
      [this, exited](std::optional<Reading>& reading) {
        is_disk_stuck_ = !reading;
        if (!reading) reading = {exited};
        std::string& traceback = reading->exited.evidence.traceback;
        if (is_disk_stuck_ && traceback.empty())
          traceback = "[no traceback, as the disk with its logs does not answer]";
        Finish(std::move(reading->exited), reading->has_error_file);
      });
}

void EvidenceQueue::Finish(event::RankExited exited, bool has_error_file) {
  handlers_.ready(std::move(exited), has_error_file);
  events_.pop_front();
  PassOn();
}

}  // namespace rankrun
