#include "launcher/options/resolve_nodes.h"

#include <unistd.h>

#include <algorithm>
#include <climits>

#include "base/files.h"
#include "base/random.h"
#include "base/text.h"
#include "host/run_folder.h"

namespace rankrun {
namespace {

constexpr int kDefaultMasterPort = 29500;
constexpr int kDefaultC10dPort = 29400;
constexpr int kDefaultEtcdPort = 2379;
constexpr size_t kLongestRunId = 512;
// torchrun's static nodes exchange no heartbeats, and so ride out a short outage. So do these.
constexpr int kHeartbeatsOfStatic = 12;

// --rdzv-conf, whose values have been checked.
class Conf {
 public:
  explicit Conf(const Settings& settings) : values_(settings.rendezvous_conf) {}

  // The first of the keys that is set.
  std::optional<std::string> Text(std::initializer_list<const char*> keys) const {
    for (const char* key : keys) {
      if (const auto found = values_.find(key); found != values_.end()) return found->second;
    }
    return std::nullopt;
  }

  Duration Time(std::initializer_list<const char*> keys, Duration fallback) const {
    return ParseTimeout(Text(keys).value_or("")).value_or(fallback);
  }

 private:
  const std::map<std::string, std::string>& values_;
};

Backend BackendOf(const Settings& settings) {
  if (settings.backend == "static") return Backend::kStatic;
  if (settings.backend != "c10d") return Backend::kEtcd;
  const std::string store_type = Conf(settings).Text({"store_type"}).value_or("tcp");
  return ToLower(store_type) == "file" ? Backend::kFile : Backend::kC10d;
}

Result<std::optional<Endpoint>> GivenEndpoint(const Settings& settings, Backend backend) {
  if (backend == Backend::kFile || !settings.endpoint_text) return std::optional<Endpoint>();
  Result<Endpoint> endpoint = ParseEndpoint(*settings.endpoint_text);
  if (!endpoint) return Fail("--rdzv-endpoint: {}", endpoint.error().message);
  if (backend == Backend::kStatic && !endpoint->port) {
    return Fail("--rdzv-endpoint: static rendezvous needs a port; write {}:{}", endpoint->host,
                kDefaultMasterPort);
  }
  return std::optional(std::move(*endpoint));
}

Status ResolveTimes(const Conf& conf, RendezvousSpec& rendezvous) {
  const bool is_static = rendezvous.backend == Backend::kStatic;
  Quorum& quorum = rendezvous.quorum;
  quorum.join_timeout = conf.Time({"join_timeout", "timeout"}, is_static ? 15min : 10min);
  // torchrun's c10d ignores `timeout`, so it may only lengthen the wait.
  if (!is_static && rendezvous.backend != Backend::kEtcd && !conf.Text({"join_timeout"}))
    quorum.join_timeout = std::max<Duration>(quorum.join_timeout, 10min);
  quorum.last_call = conf.Time({"last_call_timeout"}, quorum.last_call);
  // A job that was handed to another host must have time to find the endpoint taken again.
  if (rendezvous.backend == Backend::kC10d)
    quorum.last_call = std::max<Duration>(quorum.last_call, 1s);
  rendezvous.reach_timeout =
      std::min(quorum.join_timeout, conf.Time({"read_timeout"}, Duration::max()));
  rendezvous.close_timeout = conf.Time({"close_timeout"}, rendezvous.close_timeout);
  rendezvous.heartbeat_timeout = conf.Time({"heartbeat_timeout"}, rendezvous.heartbeat_timeout);
  rendezvous.heartbeat_interval = conf.Time({"keep_alive_interval"}, rendezvous.heartbeat_interval);
  const int heartbeats =
      ParseInteger(conf.Text({"keep_alive_max_attempt"}).value_or(""), 1, INT_MAX)
          .value_or(is_static ? kHeartbeatsOfStatic : 3);
  quorum.silence =
      FromSeconds(std::min(ToSeconds(rendezvous.heartbeat_interval) * heartbeats, 1e7));
  if (quorum.silence >= 1s && rendezvous.heartbeat_timeout > 0s &&
      rendezvous.heartbeat_interval >= 10ms)
    return kOk;
  return Fail(
      "--rdzv-conf: healthy nodes would be lost; make keep_alive_interval times "
      "keep_alive_max_attempt at least 1 s, and heartbeat_timeout more than 0");
}

Status ResolveEtcd(const Conf& conf, RendezvousSpec& rendezvous) {
  rendezvous.etcd_prefix = conf.Text({"etcd_prefix"}).value_or(rendezvous.etcd_prefix);
  while (rendezvous.etcd_prefix.ends_with('/')) rendezvous.etcd_prefix.pop_back();
  const TlsFiles files{conf.Text({"ca_cert", "cacert"}).value_or(""),
                       conf.Text({"ssl_cert", "cert"}).value_or(""),
                       conf.Text({"ssl_cert_key", "key"}).value_or("")};
  const bool has_files = !files.authority.empty() || !files.certificate.empty();
  if (ToLower(conf.Text({"protocol"}).value_or(has_files ? "https" : "http")) == "http") return kOk;
  if (!files.key.empty() && files.certificate.empty()) {
    return Fail("--rdzv-conf: a key needs its certificate; add ssl_cert");
  }
  for (const std::string& path : {files.authority, files.certificate, files.key}) {
    if (!path.empty() && access(path.c_str(), R_OK) != 0) {
      return Error{FailWithErrno("--rdzv-conf: cannot read {}", Quoted(path)).message};
    }
  }
  const auto context = TlsClient::MakeContext(files);
  if (!context) return Fail("--rdzv-conf: {}", context.error().message);
  rendezvous.tls = *context;
  return kOk;
}

Status ResolvePlace(const Settings& settings, const std::optional<Endpoint>& given,
                    RendezvousSpec& rendezvous) {
  if (rendezvous.backend == Backend::kFile) {
    rendezvous.host = AbsolutePath(settings.endpoint_text.value_or(""));
    if (settings.endpoint_text && IsFolder(ParentOf(rendezvous.host))) return kOk;
    return Fail(
        "store_type=file needs --rdzv-endpoint to be a path in a folder that all nodes share");
  }
  const Endpoint endpoint = given.value_or(
      rendezvous.backend == Backend::kStatic ? Endpoint{settings.master_addr, settings.master_port}
                                             : Endpoint{"localhost"});
  rendezvous.host = endpoint.host;
  rendezvous.port =
      endpoint.port.value_or(rendezvous.backend == Backend::kStatic ? kDefaultMasterPort
                             : rendezvous.backend == Backend::kEtcd ? kDefaultEtcdPort
                                                                    : kDefaultC10dPort);
  if (rendezvous.port != 0) return kOk;
  return Fail("other nodes cannot find port 0; give the same real port on every node");
}

Status ResolveRendezvous(const Settings& settings, const std::optional<Endpoint>& endpoint,
                         JobSpec& spec) {
  const Conf conf(settings);
  RendezvousSpec& rendezvous = spec.rendezvous;
  rendezvous.backend = BackendOf(settings);
  const bool is_static = rendezvous.backend == Backend::kStatic;
  rendezvous.quorum.min = is_static ? settings.nodes.max : settings.nodes.min;
  rendezvous.quorum.max = settings.nodes.max;
  rendezvous.job = spec.run_id;
  if (rendezvous.job.size() > kLongestRunId) {
    return Fail("--rdzv-id is too long; use at most {} bytes", kLongestRunId);
  }
  rendezvous.job = ToValidUtf8(rendezvous.job);
  rendezvous.state_folders = StateFolderCandidates(spec.environment, geteuid());
  rendezvous.quorum.needs_node_ranks = is_static;
  if (is_static || settings.node_rank < settings.nodes.max)
    rendezvous.node_rank = is_static ? settings.node_rank.value_or(0) : settings.node_rank;
  rendezvous.local_address = settings.local_addr.value_or("");
  if (const auto is_host = conf.Text({"is_host"}))
    rendezvous.is_host = ParseSwitch(*is_host).value_or(false);
  if (is_static) rendezvous.is_host = rendezvous.node_rank == 0;
  RANKRUN_TRY(ResolvePlace(settings, endpoint, rendezvous));
  RANKRUN_TRY(ResolveTimes(conf, rendezvous));
  if (rendezvous.backend == Backend::kEtcd) RANKRUN_TRY(ResolveEtcd(conf, rendezvous));
  spec.store.host = is_static ? rendezvous.host : "";
  spec.store.port = is_static ? rendezvous.port : 0;
  return kOk;
}

// Ranks print their environment often enough that they must not have it.
Status TakeToken(JobSpec& spec) {
  const auto variable = spec.environment.find("RANKRUN_TOKEN");
  if (variable == spec.environment.end()) return kOk;
  spec.rendezvous.token = Trim(variable->second);
  spec.environment.erase(variable);
  if (!spec.rendezvous.token.empty()) return kOk;
  return Fail("RANKRUN_TOKEN is empty, which would protect nothing; give it a value or unset it");
}

}  // namespace

Status ResolveNodes(const Settings& settings, JobSpec& spec, std::vector<std::string>& warnings) {
  const Status token = TakeToken(spec);
  spec.store.hosted_by_rank0 = settings.store_on_rank0.value_or(
      Lookup(spec.environment, "TORCH_DISABLE_SHARE_RDZV_TCP_STORE") == "1");
  spec.store.host = settings.local_addr.value_or(spec.store.host);
  if (settings.standalone) {
    spec.run_id = RandomUuid();
    if (settings.nodes.min == 1) return kOk;
    return Fail("--standalone is for one node; leave it out, and give --rdzv-endpoint");
  }
  if (settings.node_rank >= settings.nodes.max) {
    const Error error =
        Fail("--node-rank {} is impossible with {}; ranks start at 0, or raise --nnodes",
             *settings.node_rank, Counted(settings.nodes.max, "node"));
    if (settings.has_static_rendezvous()) return error;
    warnings.push_back(error.message + " (ignored, as this job does not need it)");
  }
  const Backend backend = BackendOf(settings);
  RANKRUN_ASSIGN(std::optional<Endpoint> endpoint, GivenEndpoint(settings, backend));
  spec.run_id = settings.rendezvous_id;
  const bool none_can_join = backend == Backend::kC10d && endpoint && endpoint->port == 0;
  if (settings.nodes.max > 1 && !(none_can_join && settings.nodes.min == 1)) {
    if (!token) return token.error();
    return ResolveRendezvous(settings, endpoint, spec);
  }
  if (backend != Backend::kStatic) return kOk;
  if (!endpoint && settings.master_port) endpoint = {settings.master_addr, settings.master_port};
  if (endpoint) {
    spec.store.host = endpoint->host;
    spec.store.port = endpoint->port.value_or(0);
  } else if (std::ranges::count(settings.given, Given{"rdzv-id", spec.run_id, kFromSlurm}) == 0) {
    spec.run_id = RandomUuid();
  }
  return kOk;
}

}  // namespace rankrun
