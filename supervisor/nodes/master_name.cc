#include "supervisor/nodes/master_name.h"

#include <algorithm>

#include "base/background.h"
#include "base/text.h"
#include "host/net/net.h"

namespace rankrun {

namespace {

constexpr Duration kPatienceWithNames = 2s;

std::string FirstNameOf(const std::string& numeric, const std::vector<std::string>& names) {
  const std::optional<Address> master = Address::Parse(numeric, 0);
  const bool is_here = master && BelongsToThisMachine(*master);
  const auto leads_there = [&](const Address& address) {
    return address.host() == numeric || (is_here && BelongsToThisMachine(address));
  };
  for (const std::string& name : names) {
    if (Address::Parse(name, 0)) continue;
    if (std::ranges::any_of(LookUpHost(name, 0).value_or({}), leads_there)) return name;
  }
  return numeric;
}

}  // namespace

void MasterNamer::Take(event::PlanUpdated update) {
  const std::string address = update.plan.master_address;
  const std::string host = update.plan.master_host;
  const bool wants_name = Contains(address, ":") && !host.empty();
  if (!wants_name || names_.contains(address)) {
    if (wants_name) update.plan.master_address = names_[address];
    waiting_.reset();
    return pass_on_(std::move(update));
  }
  waiting_ = std::move(update);
  if (std::exchange(is_looking_, true)) return;
  lookup_.Run<std::string>(
      kPatienceWithNames,
      [address, names = std::vector{endpoint_, host}] { return FirstNameOf(address, names); },
      [this, address](const std::optional<std::string>& name) {
        is_looking_ = false;
        names_[address] = name.value_or(address);
        if (waiting_) Take(*std::exchange(waiting_, std::nullopt));
      });
}

}  // namespace rankrun
