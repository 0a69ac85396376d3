#pragma once

#include <functional>
#include <memory>
#include <optional>

#include "base/console.h"
#include "rendezvous/meeting.h"
#include "supervisor/job_spec.h"
#include "supervisor/nodes/master_name.h"
#include "supervisor/policy/coordinator.h"
#include "supervisor/policy/events.h"

namespace rankrun {

// Joins this node's Job to the Coordinator: through the meeting, or directly if the node is alone.
// Runs the Coordinator while this launcher is the chair.
class Cluster : private Meeting::Listener {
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
  void Rejoin() { meeting_->Rejoin(); }
  void Mail(const std::optional<NodeId>& to, const Json& body);
  void LendPort(bool lent);
  void Close(std::function<void()> then);

 private:
  void OnJoined(const Location& location) override;
  void OnWord(const Json& plan, const Json& standing) override;
  void OnLease(std::optional<Instant> until) override { handlers_.lease(until); }
  void OnSevered(const Severance& severance) override;
  void OnStartingOver() override;
  void OnFailed(const Error& error) override;
  void OnMail(const NodeId& from, const Json& body) override { handlers_.mail(from, body); }
  void OnNotice(const std::string& message) override { console_.Say(message); }
  bool OnStranger(Fd& connection) override { return handlers_.stranger(connection); }
  void OnChair(const Minutes& minutes) override;
  void OnState(const NodeId& node, const Json& state) override;
  void OnAbsent(const NodeId& node, const Absence& absence) override;

  void DecideSoon();
  void Decide();
  void Publish(const Plan& plan, const Standings& standings);

  EventLoop& loop_;
  const JobSpec& spec_;
  Console& console_;
  Handlers handlers_;
  MasterNamer master_namer_{loop_, spec_.meeting.host, handlers_.event};
  std::unique_ptr<Meeting> meeting_;
  std::optional<Coordinator> coordinator_;
  Timer decide_;
  bool decision_is_due_ = false;
  Instant rest_until_;
  bool closing_ = false;
  std::optional<Plan> published_plan_;
  Standings published_standings_;
};

NodeInfo DescribeThisNode(const JobSpec& spec);

}  // namespace rankrun
