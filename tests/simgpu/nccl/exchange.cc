#include "tests/simgpu/nccl/exchange.h"

#include <poll.h>

#include <deque>

#include "tests/simgpu/cuda/memory.h"

namespace simgpu {
namespace {

constexpr int kMillisecondsBetweenAbortChecks = 50;

// One direction of a link, with the messages that it has yet to carry.
class Lane {
 public:
  Lane(const ncclComm::Link& link, bool is_outgoing) : link_(link), is_outgoing_(is_outgoing) {}

  void Add(const Message& message) { messages_.push_back(&message); }
  bool is_done() const { return messages_.empty(); }
  pollfd wait() const {
    return {is_stuck_ ? -1 : fd(), static_cast<short>(is_outgoing_ ? POLLOUT : POLLIN)};
  }

  void Advance(ncclComm& communicator) {
    while (!is_done() && !is_stuck_) {
      const Message& message = *messages_.front();
      if (is_outgoing_) envelope_ = message.envelope;
      const bool is_in_envelope = at_ < sizeof envelope_;
      char* place = is_in_envelope ? reinterpret_cast<char*>(&envelope_) + at_
                                   : Contents(message.data) + (at_ - sizeof envelope_);
      const size_t end = sizeof envelope_ + (is_in_envelope ? 0 : message.envelope.bytes);
      const ssize_t moved = is_outgoing_ ? send(fd(), place, end - at_, MSG_DONTWAIT | MSG_NOSIGNAL)
                                         : recv(fd(), place, end - at_, MSG_DONTWAIT);
      if (moved < 0 && errno == EAGAIN) return;
      if (moved <= 0) return LosePeer(communicator);
      at_ += moved;
      is_stuck_ = at_ == sizeof envelope_ && envelope_ != message.envelope;
      if (is_stuck_ || at_ < sizeof envelope_ + message.envelope.bytes) continue;
      messages_.pop_front();
      at_ = 0;
    }
  }

 private:
  int fd() const { return is_outgoing_ ? link_.out : link_.in; }

  // Over NVLink or shared memory nothing tells that a peer has died.
  void LosePeer(ncclComm& communicator) {
    is_stuck_ = true;
    if (link_.is_remote && !communicator.is_closed && communicator.error == ncclSuccess)
      communicator.error = WarnOfClosedPeer(link_.address);
  }

  const ncclComm::Link& link_;
  bool is_outgoing_;
  std::deque<const Message*> messages_;
  Envelope envelope_;
  size_t at_ = 0;
  bool is_stuck_ = false;
};

}  // namespace

void RunExchange(ncclComm& communicator, const Exchange& exchange) {
  std::vector<Lane> lanes;
  for (const ncclComm::Link& link : communicator.links) {
    lanes.emplace_back(link, true);
    lanes.emplace_back(link, false);
  }
  for (const Message& message : exchange.sends) lanes.at(2 * message.peer).Add(message);
  for (const Message& message : exchange.receives) lanes.at(2 * message.peer + 1).Add(message);
  for (;;) {
    if (communicator.is_closed || IsPoisoned()) return;
    std::vector<pollfd> waits;
    for (Lane& lane : lanes) {
      lane.Advance(communicator);
      if (!lane.is_done()) waits.push_back(lane.wait());
    }
    if (waits.empty()) break;
    poll(waits.data(), waits.size(), kMillisecondsBetweenAbortChecks);
  }
  for (const Work& reduce : exchange.reductions) reduce();
}

}  // namespace simgpu
