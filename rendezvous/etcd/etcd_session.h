#pragma once

#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>

#include "rendezvous/etcd/etcd_call.h"
#include "rendezvous/lease.h"

namespace rankrun {

// One stay of a launcher in etcd: a lease that it keeps alive, writes that it sees through, and a
// mirror of the job's keys. Failed requests are repeated for as long as the lease lasts.
class EtcdSession {
 public:
  struct Entry {
    std::string value;
    int64_t created = 0;  // revisions
    int64_t modified = 0;
  };

  struct Handlers {
    std::function<void()> on_granted;
    // Keys are without the prefix, and `entry` is null for one that has gone.
    std::function<void(const std::string& key, const Entry* entry)> on_change;
    // The mirror is whole as of some revision.
    std::function<void()> on_settled;
    // The last call; it may destroy the session.
    std::function<void(const Error&)> on_end;
  };

  EtcdSession(EventLoop& loop, const RendezvousSpec& spec, EtcdServer& server, std::string prefix,
              Transport::Listener& listener, Handlers handlers);

  // Writes are made in order, and a later value replaces one that is still waiting. The key goes
  // when the session does or, with `lifetime`, after that.
  void Put(const std::string& key, std::string value, std::optional<Duration> lifetime = {});
  bool has_written_all() const { return writes_.empty(); }
  // Removes this session's keys.
  void Revoke(std::function<void()> then);

 private:
  struct Write {
    std::string key;
    std::string value;
    std::optional<Duration> lifetime;
    int64_t lease = 0;
  };
  using Call = std::unique_ptr<EtcdCall>;

  // `again` is set to fire if the request fails in a way that may pass.
  Call Ask(const std::string& method, const Json& request, Timer& again,
           std::function<void(const Json&)> then);
  Json Range() const;
  void KeepAlive();
  void WriteNext();
  void Load();
  void Follow(int64_t revision);
  void Note(const std::string& full_key, std::optional<Entry> entry);
  void Halt();
  void End(const Error& error);

  EventLoop& loop_;
  const RendezvousSpec& spec_;
  EtcdServer& server_;
  std::string prefix_;
  Handlers handlers_;
  Lease lease_;
  int64_t lease_id_ = 0;
  std::deque<Write> writes_;
  std::map<std::string, int64_t> versions_;  // of the keys that it has written
  std::map<std::string, int64_t> mirror_;    // when each key was last modified
  Call keeping_;
  Call writing_;
  Call following_;
  Timer keep_again_{loop_, [this] { KeepAlive(); }};
  Timer write_again_{loop_, [this] { WriteNext(); }};
  Timer load_again_{loop_, [this] { Load(); }};
};

}  // namespace rankrun
