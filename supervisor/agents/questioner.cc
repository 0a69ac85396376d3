#include "supervisor/agents/questioner.h"

#include "supervisor/sampling/stack_dumper.h"

namespace rankrun {

void Questioner::Ask(const std::vector<int64_t>& processes, const std::string& question) {
  std::vector<StackRequest> asleep;
  for (const int64_t number : processes) {
    const std::optional<AgentServer::Contact> contact = agents_.ContactOf(number);
    if (!contact) continue;
    const PythonProcess& process = agents_.processes().at(number);
    if (process.failure || process.has_finished) continue;
    agents_.Ask(number, question);
    if (!process.is_listening && !process.loader_index)
      asleep.push_back({number, *contact, keepers_.KeeperOf(process.slot)});
  }
  if (!asleep.empty())
    background_.Run<std::vector<StackRequest>>(
        0s, [asleep] { return PromptForStacks(asleep); }, [](const auto&) {});
}

}  // namespace rankrun
