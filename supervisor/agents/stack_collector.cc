#include "supervisor/agents/stack_collector.h"

namespace rankrun {

void StackCollector::Collect(const std::vector<int64_t>& processes,
                             std::function<void(Stacks)> then) {
  using Requests = std::vector<StackRequest>;
  Requests requests;
  for (const int64_t number : processes) {
    const std::optional<AgentServer::Contact> contact = agents_.ContactOf(number);
    if (!contact) continue;
    agents_.TakeDump(number);  // of a signal that came late, or from someone else
    requests.push_back({number, *contact, keepers_.KeeperOf(agents_.processes().at(number).slot)});
  }
  if (requests.empty()) return then({});
  background_.Run<Requests>(
      2 * kTimeToDumpStacks, [requests] { return PromptForStacks(requests); },
      [this, requests, then = std::move(then)](const std::optional<Requests>& prompted) {
        Parse(prompted.value_or(requests), then);
      });
}

void StackCollector::Parse(const std::vector<StackRequest>& requests,
                           const std::function<void(Stacks)>& then) {
  agents_.Drain();
  Stacks stacks;
  for (const StackRequest& request : requests) {
    const std::string dump = agents_.TakeDump(request.process);
    Stack& stack = stacks[request.process] = {ParseFaulthandlerDump(dump), request.problem,
                                              std::ssize(dump), request.contact.id.pid};
    if (!stack.frames.empty()) stack.problem = StackProblem::kNone;
  }
  const auto add_sources = [stacks]() mutable {
    for (auto& [number, stack] : stacks) AddSource(stack.frames, stack.pid);
    return stacks;
  };
  background_.Run<Stacks>(1s, add_sources,
                          [stacks, then](const std::optional<Stacks>& with_sources) {
                            then(with_sources.value_or(stacks));
                          });
}

}  // namespace rankrun
