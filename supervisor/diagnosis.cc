#include "supervisor/diagnosis.h"

#include "supervisor/diagnose/progress/survey.h"
#include "supervisor/keeper/rank_command.h"
#include "supervisor/ranks/save_folder.h"
#include "supervisor/status/local_status.h"

namespace rankrun {

Diagnosis::Diagnosis(EventLoop& loop, Parts parts)
    : parts_(std::move(parts)),
      diagnosers_(parts_.spec),
      gate_(loop,
            {[this](const auto& change, Duration waited) { return AnswerGate(change, waited); },
             [this](const FileEvent& event) { NoteFileEvent(event); }}),
      background_(loop),
      wake_(loop, [this] { Take(news::Tick{}); }) {}

void Diagnosis::ListenForSaves(const std::string& run_folder) {
  if (parts_.spec.checkpoint_folder.empty()) return;
  const Status listening = run_folder.empty() ? Fail("the journal's library cannot be used")
                                              : gate_.Listen(SavesSocketOf(run_folder));
  watches_saves_ = static_cast<bool>(listening);
  if (!listening) parts_.console.PrintMessage(DescribeUnwatchedSaves(listening.error().message));
}

GateAnswer Diagnosis::AnswerGate(const FileEvent& change, Duration waited) {
  const GateAnswer answer = diagnosers_.saves.Answer(change, waited, gate_.is_changing(),
                                                     parts_.observer.attempt(), Clock::now());
  WakeBy(diagnosers_.saves.review_at());
  return answer;
}

void Diagnosis::NoteFileEvent(const FileEvent& event) {
  diagnosers_.saves.Note(event, parts_.observer.attempt(), Clock::now());
  WakeBy(diagnosers_.saves.review_at());
}

void Diagnosis::Take(News news) {
  // What is still at the gate belongs to the attempt that ends, and not to the next.
  if (news.Get<news::AttemptBegan>() || news.Get<news::AttemptEnded>()) gate_.Poll();
  NodeSnapshot& node = parts_.observer.Snapshot();
  node.news = std::move(news);
  const bool is_nested = !steps_.empty();
  wake_.Cancel();
  wake_at_ = Instant::max();
  WakeBy(steps_.emplace_back(diagnosers_.Next(node, Clock::now())).next_at);
  // What a finding or a request brings about is diagnosed at once, but acted on in its turn.
  for (; !is_nested && !steps_.empty(); steps_.pop_front()) {
    for (const Finding& finding : steps_.front().findings) PassOn(finding);
    for (const Request& request : steps_.front().requests) Fulfil(request);
  }
}

void Diagnosis::WakeBy(Instant when) {
  if (when < wake_at_) wake_.SetAt(wake_at_ = when);
}

void Diagnosis::PassOn(const Finding& finding) {
  RunReporter& reporter = parts_.reporter;
  const auto print_everywhere = [&](const std::string& message) {
    parts_.console.PrintMessage(message);
    parts_.surveyor.PrintOnOtherNodes(message);
  };
  finding.Visit(
      Overloaded{[&](const event::Trouble& one) { parts_.on_event(WithStacksShown(one)); },
                 [&](const event::HelpersAtWork& one) { parts_.on_event(one); },
                 [&](const event::SavesChanged& one) { parts_.on_event(one); },
                 [&](const Notice& one) { reporter.PrintNotice(one.cause); },
                 [&](const LoaderRenewed& one) { reporter.NoteRenewal(one); },
                 [&](const JobSaved& /*one*/) { reporter.NoteSave(); },
                 [&](const StoppedInStandstill& one) { reporter.NoteStop(one); },
                 [&](const StandstillEnded& one) { reporter.NoteEnd(one); },
                 [&](const GroupProblem& one) { print_everywhere(Describe(one)); },
                 [&](const MissingRanks& one) { print_everywhere(Describe(one)); },
                 [&](const auto& one) { parts_.console.PrintMessage(Describe(one)); }});
}

event::Trouble Diagnosis::WithStacksShown(event::Trouble trouble) {
  if (!trouble.stacks.empty())
    parts_.surveyor.PrintOnOtherNodes(
        parts_.reporter.ShowHungStacks(std::exchange(trouble.stacks, {}), trouble.cause));
  return trouble;
}

void Diagnosis::Fulfil(const Request& request) {
  Observer& observer = parts_.observer;
  const auto take_survey = [this, round = observer.attempt().round](const Survey& survey) {
    if (round == parts_.observer.attempt().round) Take(survey);
  };
  request.Visit(Overloaded{
      [&](const Inspection& what) {
        observer.inspector().Inspect(what, [this, what] { Take(what); });
      },
      [&](const Writers& watched) { Take(gate_.Poll(watched)); },
      [&](const Bulletin& bulletin) {
        const auto* trouble = bulletin.Get<event::Trouble>();
        parts_.surveyor.Broadcast(trouble != nullptr ? WithStacksShown(*trouble) : bulletin);
      },
      [&](const OwnPort& own) {
        if (parts_.store.AlsoServe(own.address, own.port))
          parts_.console.PrintMessage(Describe(own));
      },
      [&](const request::AskNodes& ask) {
        parts_.surveyor.Ask(ask.question, ask.patience, take_survey);
      },
      [&](const request::TakeCensus& census) {
        observer.agents().Ask(census.python, fmt::format("census {}", census.number));
      },
      [&](const request::RenewWorker& renew) {
        observer.agents().Ask(renew.python,
                              fmt::format("renew {} {}", renew.least_growth, renew.room));
      },
      [&](const request::DropOldSaves& drop) {
        const auto work = [folder = parts_.spec.real_checkpoint_folder, drop] {
          DropOldSaves(folder, drop.paths);
          return true;
        };
        background_.Run<bool>([] { return false; }, work,
                              [this](const auto& /*done*/) {
                                Take(news::OldSavesDropped{});
                                gate_.Poll();
                              });
      },
      [&](const request::SampleGpus& sample) { observer.gpus().AskAfter(sample.after); }});
}

void Diagnosis::Answer(const Survey& question, const Surveyor::Then& reply) {
  if (question.topic <= Survey::Topic::kWaits) parts_.observer.agents().Drain();
  Take(news::Surveyed{question.topic, question.is_ending});
  parts_.observer.inspector().Inspect(InspectionFor(question), [this, question, reply] {
    const NodeSnapshot& node = parts_.observer.Snapshot();
    Survey answer = AnswerTo(question, node, Clock::now());
    if (question.topic == Survey::Topic::kPace)
      answer.paces = progress().paces().Sample(node, Clock::now());
    if (question.topic == Survey::Topic::kFigures) answer.figures = Figures();
    if (question.topic == Survey::Topic::kProfile) {
      answer.profiles = parts_.observer.profiler().Collect(question.with_stacks);
      for (RankProfile& profile : answer.profiles)
        profile.delay_share = progress().paces().DelayBy(profile.id.rank);
    }
    reply(answer);
  });
}

std::optional<SaveNews> Diagnosis::Saves() const {
  return watches_saves_ ? std::optional(diagnosers_.saves.News(Clock::now())) : std::nullopt;
}

std::vector<Json> Diagnosis::Figures() {
  return FiguresOf(parts_.observer.Snapshot(), memory(), progress().paces(), Clock::now());
}

}  // namespace rankrun
