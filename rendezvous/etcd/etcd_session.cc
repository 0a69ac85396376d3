#include "rendezvous/etcd/etcd_session.h"

#include <algorithm>
#include <cmath>

namespace rankrun {
namespace {

constexpr Duration kPauseAfterTrouble = 200ms;

Json GrantOf(Duration lifetime) {
  return Json::Object{{"TTL", static_cast<int64_t>(std::ceil(ToSeconds(lifetime)))}};
}

std::string KeyOf(const Json& pair) { return FromBase64(pair["key"].text().value_or("")); }

EtcdSession::Entry EntryOf(const Json& pair) {
  return {FromBase64(pair["value"].text().value_or("")), EtcdNumber(pair["create_revision"]),
          EtcdNumber(pair["mod_revision"])};
}

}  // namespace

EtcdSession::EtcdSession(EventLoop& loop, const RendezvousSpec& spec, EtcdServer& server,
                         std::string prefix, Transport::Listener& listener, Handlers handlers)
    : loop_(loop),
      spec_(spec),
      server_(server),
      prefix_(std::move(prefix)),
      handlers_(std::move(handlers)),
      lease_(loop, spec, listener, [this] { End(Fail("etcd did not renew its lease in time")); }) {
  // The extra second is for a SIGKILL to take effect before the others go on.
  keeping_ =
      std::make_unique<EtcdCall>(loop, server, "lease/grant", GrantOf(spec.quorum.silence + 1s),
                                 [this, sent_at = Clock::now()](const Result<Json>& answer) {
                                   if (!answer) return End(answer.error());
                                   lease_id_ = EtcdNumber((*answer)["ID"]);
                                   lease_.Renew(sent_at);
                                   keep_again_.SetAt(sent_at + spec_.heartbeat());
                                   Load();
                                   handlers_.on_granted();
                                 });
}

EtcdSession::Call EtcdSession::Ask(const std::string& method, const Json& request, Timer& again,
                                   std::function<void(const Json&)> then) {
  return std::make_unique<EtcdCall>(
      loop_, server_, method, request,
      [this, &again, then = std::move(then)](const Result<Json>& answer) {
        if (lease_.has_run_out()) return;  // its timer is about to fire
        if (answer) return then(*answer);
        if (answer.error().number == ENOENT) return End(Fail("its lease in etcd has expired"));
        if (answer.error().number == EPROTO) return End(answer.error());
        again.SetAfter(kPauseAfterTrouble);
      });
}

void EtcdSession::KeepAlive() {
  keeping_ = Ask("lease/keepalive", Json::Object{{"ID", std::to_string(lease_id_)}}, keep_again_,
                 [this, sent_at = Clock::now()](const Json& answer) {
                   if (EtcdNumber(answer["TTL"]) <= 0)
                     return End(Fail("its lease in etcd has expired"));
                   lease_.Renew(sent_at);
                   keep_again_.SetAt(sent_at + spec_.heartbeat());
                 });
}

void EtcdSession::Put(const std::string& key, std::string value, std::optional<Duration> lifetime) {
  if (writes_.empty()) {
    writes_.push_back({key, std::move(value), lifetime});
    return WriteNext();
  }
  const auto waiting = std::ranges::find(writes_.begin() + 1, writes_.end(), key, &Write::key);
  if (waiting != writes_.end()) {
    waiting->value = std::move(value);
  } else {
    writes_.push_back({key, std::move(value), lifetime});
  }
}

void EtcdSession::WriteNext() {
  if (writes_.empty()) return;
  const Write& write = writes_.front();
  if (write.lifetime && write.lease == 0) {
    writing_ =
        Ask("lease/grant", GrantOf(*write.lifetime), write_again_, [this](const Json& answer) {
          writes_.front().lease = EtcdNumber(answer["ID"]);
          WriteNext();
        });
    return;
  }
  // A request that timed out may still arrive, after a later one. The version that it expects
  // will then have passed.
  const std::string key = ToBase64(prefix_ + write.key);
  const Json expected = Json::Object{
      {"key", key}, {"target", "VERSION"}, {"version", std::to_string(versions_[write.key])}};
  const Json put =
      Json::Object{{"key", key},
                   {"value", ToBase64(write.value)},
                   {"lease", std::to_string(write.lifetime ? write.lease : lease_id_)}};
  const Json look = Json::Object{{"key", key}, {"keys_only", true}};
  const Json request =
      Json::Object{{"compare", Json::Array{expected}},
                   {"success", Json::Array{Json::Object{{"request_put", put}}}},
                   {"failure", Json::Array{Json::Object{{"request_range", look}}}}};
  writing_ = Ask("kv/txn", request, write_again_, [this](const Json& answer) {
    int64_t& version = versions_[writes_.front().key];
    if (answer["succeeded"] == Json(true)) {
      ++version;
      writes_.pop_front();
    } else {
      version = 0;
      for (const Json& response : answer["responses"].items()) {
        for (const Json& pair : response["response_range"]["kvs"].items()) {
          version = EtcdNumber(pair["version"]);
        }
      }
    }
    WriteNext();
  });
}

Json EtcdSession::Range() const {
  std::string end = prefix_;
  ++end.back();
  return Json::Object{{"key", ToBase64(prefix_)}, {"range_end", ToBase64(end)}};
}

void EtcdSession::Load() {
  following_ = Ask("kv/range", Range(), load_again_, [this](const Json& answer) {
    std::map<std::string, std::optional<Entry>> now;
    for (const auto& [key, entry] : mirror_) now[prefix_ + key];
    for (const Json& pair : answer["kvs"].items()) now[KeyOf(pair)] = EntryOf(pair);
    for (auto& [key, entry] : now) Note(key, std::move(entry));
    Follow(EtcdNumber(answer["header"]["revision"]) + 1);
    Copy(handlers_.on_settled)();
  });
}

void EtcdSession::Follow(int64_t revision) {
  Json watch = Range();
  watch.Set("start_revision", std::to_string(revision));
  following_ = Ask(
      "watch", Json::Object{{"create_request", watch}}, load_again_, [this](const Json& answer) {
        if (answer["canceled"] == Json(true)) return load_again_.SetAfter(kPauseAfterTrouble);
        for (const Json& event : answer["events"].items()) {
          const bool deleted = event["type"] == Json("DELETE");
          Note(KeyOf(event["kv"]), deleted ? std::nullopt : std::optional(EntryOf(event["kv"])));
        }
        Copy(handlers_.on_settled)();
      });
}

void EtcdSession::Note(const std::string& full_key, std::optional<Entry> entry) {
  if (!full_key.starts_with(prefix_)) return;
  const std::string key = full_key.substr(prefix_.size());
  if (!entry) {
    if (mirror_.erase(key) > 0) handlers_.on_change(key, nullptr);
  } else if (std::exchange(mirror_[key], entry->modified) != entry->modified) {
    handlers_.on_change(key, &*entry);
  }
}

void EtcdSession::Revoke(std::function<void()> then) {
  Halt();
  keeping_ = std::make_unique<EtcdCall>(
      loop_, server_, "lease/revoke", Json::Object{{"ID", std::to_string(lease_id_)}},
      [then = std::move(then)](const Result<Json>& /*answer*/) { then(); });
}

void EtcdSession::Halt() {
  lease_.Forget();
  for (Call* call : {&keeping_, &writing_, &following_}) call->reset();
  for (Timer* timer : {&keep_again_, &write_again_, &load_again_}) timer->Cancel();
}

void EtcdSession::End(const Error& error) {
  Halt();
  Copy(handlers_.on_end)(error);
}

}  // namespace rankrun
