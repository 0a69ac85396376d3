#include "supervisor/agents/stack_collector.h"

#include <algorithm>

#include "supervisor/agents/tally_message.h"

namespace rankrun {

namespace {

constexpr Duration kTimeToTellStack = 1s;

}  // namespace

StackCollector::StackCollector(EventLoop& loop, AgentServer& agents, const KeeperPool& keepers)
    : loop_(loop), agents_(agents), keepers_(keepers), background_(loop) {
  agents.AddListener([this](const PythonProcess& process, const AgentMessage& message) {
    if (message.kind != "stack") return;
    for (Collection& collection : collections_) {
      if (collection.silent.erase(process.number) > 0)
        collection.stacks[process.number].frames = StackIn(message);
    }
  });
}

void StackCollector::Collect(const std::vector<int64_t>& processes, Fate fate,
                             std::function<void(Stacks)> then) {
  Requests requests;
  for (const int64_t number : processes) {
    if (const std::optional<AgentServer::Contact> contact = agents_.ContactOf(number))
      requests.push_back(
          {number, *contact, keepers_.KeeperOf(agents_.processes().at(number).slot)});
  }
  if (requests.empty()) return then({});
  const auto collection = collections_.emplace(collections_.end(), loop_);
  for (const StackRequest& request : requests) {
    collection->silent.insert(request.process);
    agents_.Ask(request.process, "stack");
  }
  const auto is_over = [collection, give_up_at = Clock::now() + kTimeToTellStack] {
    return collection->silent.empty() || Clock::now() > give_up_at;
  };
  collection->answered.Await(is_over, [=, this]() mutable {
    for (StackRequest& request : requests) {
      request.has_answered = !collection->silent.contains(request.process);
      request.is_signalled = !request.has_answered && fate == Fate::kEnding;
    }
    const Stacks answers = std::move(collection->stacks);
    collections_.erase(collection);
    Examine(requests, answers, std::move(then));
  });
}

void StackCollector::Examine(const Requests& requests, const Stacks& answers,
                             std::function<void(Stacks)> then) {
  for (const StackRequest& request : requests) {
    if (request.is_signalled) agents_.TakeDump(request.process);  // of someone else's signal
  }
  background_.Run<Requests>(
      2 * kTimeToDumpStacks, [requests] { return ExamineForStacks(requests); },
      [this, requests, answers, then = std::move(then)](const std::optional<Requests>& examined) {
        ReadDumps(examined.value_or(requests), answers, then);
      });
}

void StackCollector::ReadDumps(const Requests& requests, Stacks stacks,
                               const std::function<void(Stacks)>& then) {
  agents_.Drain();
  std::vector<int64_t> dumped;
  for (const StackRequest& request : requests) {
    Stack& stack = stacks[request.process];
    stack.pid = request.contact.id.pid;
    stack.problem = request.problem;
    if (!request.is_signalled) continue;
    stack.frames = ParseFrames(agents_.TakeDump(request.process));
    if (!stack.frames.empty()) dumped.push_back(request.process);
  }
  if (dumped.empty()) return then(std::move(stacks));
  const auto add_sources = [stacks, dumped]() mutable {
    for (const int64_t number : dumped) AddSource(stacks[number].frames, stacks[number].pid);
    return stacks;
  };
  background_.Run<Stacks>(1s, add_sources,
                          [stacks, then](const std::optional<Stacks>& with_sources) {
                            then(with_sources.value_or(stacks));
                          });
}

}  // namespace rankrun
