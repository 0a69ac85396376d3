#pragma once

#include <functional>
#include <memory>
#include <optional>

#include "base/console.h"
#include "rendezvous/transport.h"
#include "supervisor/model/events.h"
#include "supervisor/model/job_spec.h"
#include "supervisor/nodes/master_name.h"
#include "supervisor/policy/coordinator.h"

namespace rankrun {

// Joins this node's NodePolicy to the Coordinator: through the transport, or directly if the node
// is alone. Runs the Coordinator while this launcher is the coordinator.
class Cluster : private Transport::Listener {
 public:
  struct Handlers {
    std::function<void(Event)> event;
    std::function<void(std::optional<Instant>)> lease;
    std::function<void(const NodeId&, const Json&)> mail;
    std::function<bool(Fd&)> stranger;
  };

  Cluster(EventLoop& loop, const JobSpec& spec, Console& console, Handlers handlers);

  void Start();
  void Post(const NodeState& state);
  void Rejoin() { transport_->Rejoin(); }
  void Mail(const std::optional<NodeId>& to, const Json& body);
  void LendPort(bool lent);
  void Close(std::function<void()> then);

 private:
  void OnJoined(const Location& location) override;
  void OnPlanUpdate(const Json& plan, const Json& status) override;
  void OnLease(std::optional<Instant> until) override { handlers_.lease(until); }
  void OnDisconnected(const Disconnect& disconnect) override;
  void OnStartingOver() override;
  void OnFailed(const Error& error) override;
  void OnMail(const NodeId& from, const Json& body) override { handlers_.mail(from, body); }
  void OnNotice(const std::string& message) override { console_.PrintMessage(message); }
  bool OnStranger(Fd& connection) override { return handlers_.stranger(connection); }
  void OnBecameCoordinator(const PublishedPlan& published) override;
  void OnState(const NodeId& node, const Json& state) override;
  void OnNodeLost(const NodeId& node, const NodeLoss& loss) override;

  void DecideSoon();
  void Decide();
  void Publish(const Plan& plan, const NodeStatuses& statuses);

  EventLoop& loop_;
  const JobSpec& spec_;
  Console& console_;
  Handlers handlers_;
  MasterNamer master_namer_{loop_, spec_.rendezvous.host, handlers_.event};
  std::unique_ptr<Transport> transport_;
  std::optional<Coordinator> coordinator_;
  Timer decide_;
  bool decision_is_due_ = false;
  Instant rest_until_;
  bool closing_ = false;
  std::optional<Plan> published_plan_;
  NodeStatuses published_statuses_;
};

NodeInfo DescribeThisNode(const JobSpec& spec);

}  // namespace rankrun
