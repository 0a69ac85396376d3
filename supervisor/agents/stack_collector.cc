#include "supervisor/agents/stack_collector.h"

#include "supervisor/agents/tally_message.h"

namespace rankrun {

namespace {

constexpr Duration kTimeToTellStack = 500ms;

}  // namespace

StackCollector::StackCollector(EventLoop& loop, AgentServer& agents, const KeeperPool& keepers)
    : agents_(agents), keepers_(keepers), background_(loop), answered_(loop) {
  agents.AddListener([this](const PythonProcess& process, const AgentMessage& message) {
    if (message.kind != "stack" || asked_.erase(process.number) == 0) return;
    if (std::vector<Frame> frames = StackIn(message); !frames.empty())
      answers_[process.number] = {std::move(frames), StackProblem::kNone, 0, process.pid};
  });
}

void StackCollector::Collect(const std::vector<int64_t>& processes, Method method,
                             std::function<void(Stacks)> then) {
  if (method == Method::kSignal) return Signal(processes, std::move(then));
  for (const int64_t number : processes) {
    if (!agents_.ContactOf(number) || !agents_.processes().at(number).is_listening) continue;
    asked_.insert(number);
    agents_.Ask(number, "stack");
  }
  const auto signal_the_silent = [this, silent = processes, then = std::move(then)]() mutable {
    asked_.clear();
    std::erase_if(silent, [this](int64_t number) { return answers_.contains(number); });
    Signal(silent, [answers = std::exchange(answers_, {}), then](Stacks stacks) {
      stacks.insert(answers.begin(), answers.end());
      then(std::move(stacks));
    });
  };
  const Instant give_up_at = Clock::now() + kTimeToTellStack;
  answered_.Await([this, give_up_at] { return asked_.empty() || Clock::now() > give_up_at; },
                  signal_the_silent);
}

void StackCollector::Signal(const std::vector<int64_t>& processes,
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
