#include "supervisor/report/notification.h"

#include "base/text.h"

namespace rankrun {

Environment VariablesOf(const Notification& news, const JobSpec& spec, const std::string& host,
                        int skipped) {
  const Account cause = news.cause.value_or(Account{.host = host});
  Environment variables = {
      {"RANKRUN_EVENT", news.event},
      {"RANKRUN_SUBJECT",
       Printable(fmt::format("{:.60} {}: {:.200}", ToValidUtf8(spec.title), news.event,
                             ToValidUtf8(Split(news.block, '\n')[0])))},
      {"RANKRUN_COMMAND", Printable(spec.title.substr(0, 2000))},
      {"RANKRUN_RUN_ID", spec.run_id},
      {"RANKRUN_HOST", Printable(cause.host.empty() ? host : cause.host)},
      {"RANKRUN_RANK", cause.rank ? std::to_string(cause.rank->rank) : ""},
      {"RANKRUN_CLASS", news.cause ? std::string(NameOf(cause.failure_class)) : ""},
      {"RANKRUN_EXIT_CODE", news.exit_code ? std::to_string(*news.exit_code) : ""},
      {"RANKRUN_ATTEMPT", std::to_string(news.attempt)},
      {"RANKRUN_LAST_SAVE", news.last_save},
      {"RANKRUN_SKIPPED", std::to_string(skipped)}};
  variables.insert(spec.environment.begin(), spec.environment.end());
  return variables;
}

bool NotificationLimit::Admits(Instant now) {
  const Instant from = std::max(paid_off_at_, now);
  if (from - now > (kBurst - 1) * kInterval) return false;
  paid_off_at_ = from + kInterval;
  return true;
}

}  // namespace rankrun
