#pragma once

// What a launcher and its keepers tell each other. Both ends are the same build, so the messages
// need no version.

#include <optional>
#include <string>
#include <vector>

#include "base/fd.h"
#include "base/json.h"

namespace rankrun {

enum class KeeperMessage {
  // To a keeper.
  kAdoptRun,  // which run it belongs to
  kStart,     // a rank's command; the descriptors are its stdout and stderr
  kSignalTree,
  kSignalLeader,
  kSignalMember,  // one pid, if it is in the tree
  // These two bring a socket, on which the keeper sends a byte when it is done.
  kSignalMainThread,  // of one pid, if it is in the tree
  kFreeze,            // the tree stands still until the socket's other end is closed
  kNotify,
  kKill,
  kPause,
  kResume,
  kLease,  // the tree must not outlive this instant, even if the launcher is frozen
  kQuit,
  // From a keeper.
  kStarted,
  kStartFailed,
  kLeaderExited,
  kTreeEmptied,
};

struct Envelope {
  KeeperMessage type{};
  Json body;
  std::vector<Fd> fds;
};

// One end of a SOCK_SEQPACKET pair. Neither call waits.
class Channel {
 public:
  explicit Channel(Fd socket) : socket_(std::move(socket)) {}

  int fd() const { return socket_.get(); }
  Status Send(KeeperMessage type, const Json& body = {}, const std::vector<int>& fds = {}) const;
  // Nothing if no message is waiting, or the other end has closed.
  std::optional<Envelope> Receive();
  bool closed() const { return closed_; }

 private:
  Fd socket_;
  bool closed_ = false;
};

// Arguments and variables are bytes, which JSON cannot carry, and may be larger than a socket's
// buffer. So lists of them travel in a memory file.
Result<Fd> PackWordLists(const std::vector<std::vector<std::string>>& lists);
std::vector<std::vector<std::string>> UnpackWordLists(const Fd& file);

}  // namespace rankrun
