#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <set>
#include <string>
#include <unordered_map>
#include <vector>

#include "base/result.h"
#include "rendezvous/store/store_protocol.h"

namespace rankrun {

// The keys, queues and waiting clients of a TCPStore, with no sockets.
class Store {
 public:
  using Client = uint64_t;
  using Send = std::function<void(Client, std::string_view)>;

  static constexpr Bytes kCapacity = 2 * kGiB;

  explicit Store(Send send, Bytes capacity = kCapacity)
      : send_(std::move(send)), capacity_(capacity) {}

  // Answers the request, and any waiting client that it satisfies. The protocol has no error
  // replies, so on an error the client is to be dropped.
  Status Handle(Client client, const StoreRequest& request);
  // Ends the client's wait, if it has one.
  void Forget(Client client);
  // What the keys of waits take, of one client and of all.
  Bytes ParkedBy(Client client) const;
  Bytes parked() const { return parked_; }
  bool has_waiting_clients() const { return !waits_.empty(); }

 private:
  // A client waits on one key at a time: the last of `keys`, then the one before it.
  struct Wait {
    std::vector<std::string> keys;
    int64_t count = kAnyValue;
    Bytes cost = 0;
  };
  // Ordered by the count that a barrier needs, so an arrival costs the same at any world size.
  using Waiters = std::set<std::pair<int64_t, Client>>;
  static constexpr int64_t kAnyValue = INT64_MIN;

  Status Answer(Client client, const StoreRequest& request, std::string& reply);
  Status Reserve(Bytes growth);
  Status Put(std::string_view key, std::string value);
  Status Append(std::string_view key, std::string_view more);
  Result<int64_t> Add(std::string_view key, int64_t amount);
  Status CompareAndSet(const StoreRequest& request, std::string& reply);
  Status Push(std::string_view key, std::string_view value);
  void Pop(std::string_view key, std::string& reply);
  bool Delete(std::string_view key);
  std::string_view Get(std::string_view key) const;
  bool Has(std::string_view key) const;
  Status BeginWait(Client client, Wait wait);
  void Park(Client client, Wait wait);
  std::optional<Wait> Unpark(Client client);
  void Wake(std::string_view key, size_t most = SIZE_MAX);

  Send send_;
  Bytes capacity_;
  Bytes used_ = 0;  // with `parked_`
  Bytes parked_ = 0;
  std::map<std::string, std::string, std::less<>> values_;
  std::map<std::string, std::deque<std::string>, std::less<>> queues_;  // none is empty
  std::map<std::string, Waiters, std::less<>> waiters_;
  std::unordered_map<Client, Wait> waits_;
};

}  // namespace rankrun
