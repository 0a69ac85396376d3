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
  if (const auto* started = std::get_if<event::RankStarted>(&event))
    leaders_[started->rank] = started->pid;
  events_.push_back(std::move(event));
  if (events_.size() == 1) PassOn();
}

void EvidenceQueue::PassOn() {
  for (; !events_.empty(); events_.pop_front()) {
    const auto* exited = std::get_if<event::RankExited>(&events_.front());
    if (exited == nullptr || exited->status.ok() || is_disk_stuck_) {
      handlers_.ready(events_.front(), false);
      continue;
    }
    return background_.Run<Reading>(
        kPatienceWithFiles,
        [reading = Reading{*exited}, files = handlers_.files_of(exited->rank),
         leader = leaders_[exited->rank]]() mutable {
          GatherEvidence(files, leader, reading.exited);
          reading.has_error_file = Exists(files.error_file);
          return reading;
        },
        [this](std::optional<Reading>& reading) {
          is_disk_stuck_ = !reading;
          if (!reading) {
            reading = {std::get<event::RankExited>(events_.front())};
            reading->exited.evidence.traceback =
                "[no traceback, as the disk with its logs does not answer]";
          }
          handlers_.ready(std::move(reading->exited), reading->has_error_file);
          events_.pop_front();
          PassOn();
        });
  }
}

}  // namespace rankrun
