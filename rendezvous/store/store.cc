#include "rendezvous/store/store.h"

#include <algorithm>

#include "base/text.h"

namespace rankrun {
namespace {

constexpr std::string_view kStopWaiting("\0", 1);
constexpr uint8_t kWaitCancelled = 1;

// Roughly what an entry takes, so that a flood of tiny ones meets the limit too.
Bytes Cost(std::string_view key, std::string_view value) {
  return std::ssize(key) + std::ssize(value) + 128;
}

Status AddToReply(std::string& reply, std::string_view bytes) {
  if (reply.size() + bytes.size() > kMaxStoreMessage)
    return Fail("a reply is over the limit of {}", FormatSize(kMaxStoreMessage));
  PutBytes(reply, bytes);
  return kOk;
}

// Without reading all of a value that appends have made long.
std::optional<int64_t> NumberIn(std::string_view value) {
  return value.size() <= 64 ? ToNumber<int64_t>(value) : std::nullopt;
}

}  // namespace

Status Store::Handle(Client client, const StoreRequest& request) {
  std::string reply;
  RANKRUN_TRY(Answer(client, request, reply));
  if (!reply.empty()) send_(client, reply);
  return kOk;
}

Status Store::Answer(Client client, const StoreRequest& request, std::string& reply) {
  const std::vector<std::string_view>& keys = request.keys;
  switch (request.op) {
    case StoreOp::kValidate:
      break;
    case StoreOp::kPing:
      PutNumber(reply, static_cast<uint32_t>(request.number));
      break;
    case StoreOp::kSet:
    case StoreOp::kMultiSet:
      for (size_t i = 0; i < keys.size(); ++i) {
        RANKRUN_TRY(Put(keys[i], std::string(request.values[i])));
      }
      break;
    case StoreOp::kAppend:
      return Append(keys[0], request.values[0]);
    case StoreOp::kCompareSet:
      return CompareAndSet(request, reply);
    case StoreOp::kGet:
    case StoreOp::kMultiGet:
      for (const std::string_view key : keys) RANKRUN_TRY(AddToReply(reply, Get(key)));
      break;
    case StoreOp::kAdd: {
      RANKRUN_ASSIGN(const int64_t sum, Add(keys[0], request.number));
      PutNumber(reply, sum);
      break;
    }
    case StoreOp::kBarrier: {
      Forget(client);
      RANKRUN_TRY(Add(keys[0], 1));
      return BeginWait(client, {{std::string(keys[0])}, request.number});
    }
    case StoreOp::kCheck:
      PutNumber<uint8_t>(
          reply, std::all_of(keys.begin(), keys.end(), [&](auto key) { return Has(key); }) ? 0 : 1);
      break;
    case StoreOp::kWait:
      Forget(client);
      return BeginWait(client, {{keys.begin(), keys.end()}});
    case StoreOp::kCancelWait:
      Forget(client);
      PutNumber(reply, kWaitCancelled);
      break;
    case StoreOp::kNumKeys:
      PutNumber<int64_t>(reply, std::ssize(values_));
      break;
    case StoreOp::kListKeys:
      PutNumber<int64_t>(reply, std::ssize(values_));
      for (const auto& [key, value] : values_) RANKRUN_TRY(AddToReply(reply, key));
      break;
    case StoreOp::kDelete:
      PutNumber<int64_t>(reply, Delete(keys[0]) ? 1 : 0);
      break;
    case StoreOp::kQueuePush:
      return Push(keys[0], request.values[0]);
    case StoreOp::kQueuePop:
      Pop(keys[0], reply);
      break;
    case StoreOp::kQueueLength: {
      const auto queue = queues_.find(keys[0]);
      PutNumber<int64_t>(reply, queue == queues_.end() ? 0 : std::ssize(queue->second));
      break;
    }
  }
  return kOk;
}

Status Store::Reserve(Bytes growth) {
  if (growth > 0 && used_ + growth > capacity_) {
    return Fail("the store is full: it holds at most {}", FormatSize(capacity_));
  }
  used_ += growth;
  return kOk;
}

Status Store::Put(std::string_view key, std::string value) {
  const auto old = values_.find(key);
  RANKRUN_TRY(Reserve(Cost(key, value) - (old == values_.end() ? 0 : Cost(key, old->second))));
  (old == values_.end() ? values_[std::string(key)] : old->second) = std::move(value);
  Wake(key);
  return kOk;
}

Status Store::Append(std::string_view key, std::string_view more) {
  const auto entry = values_.find(key);
  if (entry == values_.end()) return Put(key, std::string(more));
  RANKRUN_TRY(Reserve(std::ssize(more)));
  entry->second += more;
  Wake(key);
  return kOk;
}

Result<int64_t> Store::Add(std::string_view key, int64_t amount) {
  const std::optional<int64_t> old = values_.contains(key) ? NumberIn(Get(key)) : 0;
  if (!old) return Fail("it added to the key {}, which does not hold a number", Quoted(key));
  const auto sum = static_cast<int64_t>(static_cast<uint64_t>(*old) + amount);
  RANKRUN_TRY(Put(key, std::to_string(sum)));
  return sum;
}

Status Store::CompareAndSet(const StoreRequest& request, std::string& reply) {
  const std::string_view key = request.keys[0];
  const std::string_view expected = request.values[0];
  if (Get(key) == expected) RANKRUN_TRY(Put(key, std::string(request.values[1])));
  PutBytes(reply, values_.contains(key) ? Get(key) : expected);
  return kOk;
}

Status Store::Push(std::string_view key, std::string_view value) {
  RANKRUN_TRY(Reserve(Cost(key, value)));
  queues_[std::string(key)].emplace_back(value);
  Wake(key, 1);
  return kOk;
}

void Store::Pop(std::string_view key, std::string& reply) {
  const auto queue = queues_.find(key);
  PutNumber<int64_t>(reply, queue == queues_.end() ? 0 : std::ssize(queue->second));
  if (queue == queues_.end()) return;
  PutBytes(reply, queue->second.front());
  used_ -= Cost(key, queue->second.front());
  queue->second.pop_front();
  if (queue->second.empty()) queues_.erase(queue);
}

bool Store::Delete(std::string_view key) {
  const auto entry = values_.find(key);
  if (entry == values_.end()) return false;
  used_ -= Cost(key, entry->second);
  values_.erase(entry);
  return true;
}

std::string_view Store::Get(std::string_view key) const {
  const auto entry = values_.find(key);
  return entry == values_.end() ? std::string_view() : entry->second;
}

bool Store::Has(std::string_view key) const {
  return values_.contains(key) || queues_.contains(key);
}

Status Store::BeginWait(Client client, Wait wait) {
  for (const std::string& key : wait.keys) wait.cost += Cost(key, "");
  RANKRUN_TRY(Reserve(wait.cost));
  used_ -= wait.cost;
  Park(client, std::move(wait));
  return kOk;
}

Bytes Store::ParkedBy(Client client) const {
  const auto wait = waits_.find(client);
  return wait == waits_.end() ? 0 : wait->second.cost;
}

void Store::Park(Client client, Wait wait) {
  const auto satisfied = [&](const std::string& key) {
    return wait.count == kAnyValue ? Has(key) : NumberIn(Get(key)).value_or(0) >= wait.count;
  };
  while (!wait.keys.empty() && satisfied(wait.keys.back())) wait.keys.pop_back();
  if (wait.keys.empty()) {
    send_(client, kStopWaiting);
    return;
  }
  waiters_[wait.keys.back()].emplace(wait.count, client);
  used_ += wait.cost;
  parked_ += wait.cost;
  waits_[client] = std::move(wait);
}

void Store::Wake(std::string_view key, size_t most) {
  const auto waiters = waiters_.find(key);
  if (waiters == waiters_.end()) return;
  const int64_t count = NumberIn(Get(key)).value_or(kAnyValue);
  std::vector<Client> woken;
  for (const auto& [needed, client] : waiters->second) {
    if (needed > count || woken.size() == most) break;
    woken.push_back(client);
  }
  for (const Client client : woken) Park(client, *Unpark(client));
}

std::optional<Store::Wait> Store::Unpark(Client client) {
  auto parked = waits_.extract(client);
  if (!parked) return std::nullopt;
  Wait& wait = parked.mapped();
  const auto waiters = waiters_.find(wait.keys.back());
  waiters->second.erase({wait.count, client});
  if (waiters->second.empty()) waiters_.erase(waiters);
  used_ -= wait.cost;
  parked_ -= wait.cost;
  return std::move(wait);
}

void Store::Forget(Client client) { Unpark(client); }

}  // namespace rankrun
