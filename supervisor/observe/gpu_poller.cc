#include "supervisor/observe/gpu_poller.h"

#include "base/files.h"
#include "base/text.h"

namespace rankrun {

namespace {

// A question that has been open for this long is not waited for.
constexpr Duration kAnswerPatience = 1s;
constexpr Duration kFirstAnswerPatience = 300ms;
constexpr Duration kProbeDelay = 200ms;
constexpr Duration kOverdueAfter = 5s;
constexpr int kProbeDeathsWorthSaying = 3;

bool DriverIsLikely(const Environment& environment) {
  const std::string folders = Lookup(environment, "LD_LIBRARY_PATH").value_or("");
  return Exists("/dev/nvidiactl") || Exists("/dev/dxg") || Exists("/dev/nvmap") ||
         std::ranges::any_of(Split(folders, ':'), [](std::string_view folder) {
           return Exists(fmt::format("{}/libnvidia-ml.so.1", folder));
         });
}

}  // namespace

GpuPoller::GpuPoller(EventLoop& loop, const JobSpec& spec, NodeSnapshot& node, Handlers handlers)
    : loop_(loop),
      environment_(spec.environment),
      node_(node),
      handlers_(std::move(handlers)),
      sampler_(std::make_shared<GpuSampler>(GpuSampler::Options{
          Lookup(environment_, "CUDA_VISIBLE_DEVICES"), spec.has_ranks() ? spec.ranks : SIZE_MAX,
          spec.memory.has_vram_budget()})) {
  node_.visible_gpus = Lookup(environment_, "CUDA_VISIBLE_DEVICES").value_or("");
  // A job without a GPU in sight is not kept waiting for the answer.
  DriverIsLikely(environment_) || spec.memory.has_vram_budget()
      ? StartProbe()
      : start_probe_.SetAfter(kProbeDelay);
}

void GpuPoller::StartProbe() {
  Result<GpuProbe> probe = GpuProbe::Start(environment_);
  if (!probe) return ReplaceProbe(probe.error().message);
  probe_.emplace(std::move(*probe));
  answers_.emplace(loop_, probe_->fd(), [this] { OnAnswer(); });
  Ask();
}

// It may have been the OOM killer's or a stray pkill's victim. One that keeps dying is tried less
// often.
void GpuPoller::ReplaceProbe(const std::string& problem) {
  answers_.reset();
  probe_.reset();
  asked_at_.reset();
  overdue_.Cancel();
  if (++probe_deaths_ == kProbeDeathsWorthSaying)
    handlers_.news(VramUnenforced{VramUnenforced::Reason::kNoDriver, problem});
  start_probe_.SetAfter(probe_deaths_ < kProbeDeathsWorthSaying ? 0s
                                                                : std::min(probe_deaths_, 60) * 1s);
}

void GpuPoller::Ask() {
  if (!probe_) return;
  if (!asked_at_ && !is_annotating_) {
    probe_->Ask();
    asked_at_ = Clock::now();
    overdue_.SetAfter(kOverdueAfter);
  }
  if (release_)
    stop_waiting_.SetAt(asked_at_.value_or(Clock::now()) +
                        (node_.gpus_at_start ? kAnswerPatience : kFirstAnswerPatience));
}

void GpuPoller::OnAnswer() {
  const std::optional<GpuSnapshot> snapshot = probe_->Take();
  if (!snapshot) return;
  if (snapshot->probe_died) return ReplaceProbe(snapshot->problem);
  probe_deaths_ = 0;
  is_annotating_ = true;
  const Instant now = Clock::now();
  background_.Run<DriverSample>(
      [] { return false; },
      [sampler = sampler_, snapshot, trees = handlers_.trees(),
       gives_up = release_ && now >= release_->wait.give_up_at] {
        return sampler->Sample(*snapshot, trees, gives_up);
      },
      [this, now, problem = snapshot->problem](std::optional<DriverSample>& sample) {
        is_annotating_ = false;
        sample->at = now;
        OnSample(std::move(*sample), problem);
      });
}

void GpuPoller::OnSample(DriverSample sample, const std::string& problem) {
  overdue_.Cancel();
  const Instant asked_at = std::exchange(asked_at_, std::nullopt).value_or(Instant());
  if (!node_.gpus_at_start)
    (node_.gpus_at_start = sampler_->at_start())->took = sample.at - asked_at;
  ApplySeats(node_.gpus = std::move(sample));
  next_sample_.Prompt();
  if (node_.gpus.gpus.empty()) {
    answers_.reset();
    probe_.reset();
    handlers_.news(VramUnenforced{VramUnenforced::Reason::kNoDriver, problem});
    return release_ ? FinishRelease() : void();
  }
  handlers_.news(news::GpusSampled{release_.has_value()});
  if (!release_) return;
  if (asked_at < release_->wait.began) return Ask();
  release_->state = release_->wait.Judge(node_.gpus, *node_.gpus_at_start);
  if (!release_->state.keeps_waiting) return FinishRelease();
  stop_waiting_.Cancel();
  ask_again_.SetAfter(50ms);
}

void GpuPoller::SampleNow(std::function<void(const DriverSample&)> then) {
  Ask();
  const Instant asked_at = Clock::now();
  next_sample_.Await(
      [this, asked_at] {
        return !probe_ || node_.gpus.at > asked_at || Clock::now() > asked_at + kAnswerPatience;
      },
      [this, before = node_.gpus, then = std::move(then)] {
        DriverSample sample = node_.gpus;
        for (GpuSample& gpu : sample.gpus) {
          const GpuSample* earlier = before.Find(gpu.index);
          for (const GpuUser& user : earlier != nullptr ? earlier->users : std::vector<GpuUser>()) {
            const auto same = std::ranges::find(gpu.users, user.pid, &GpuUser::pid);
            if (same == gpu.users.end())
              gpu.users.push_back(user);
            else if (!same->owner)
              same->owner = user.owner;
          }
        }
        then(sample);
      });
}

void GpuPoller::AwaitRelease(Duration patience, bool before_restart,
                             std::function<void(const ReleaseState&)> then) {
  if (!probe_) return then({});
  release_ = {{Clock::now(), Clock::now() + patience, before_restart}, std::move(then)};
  Ask();
}

void GpuPoller::Reseat(const std::vector<GpuSeat>& seats) {
  if (seats.empty() || !node_.gpus_at_start) return;
  node_.visible_gpus = NamesOf(seats_ = seats);
  ApplySeats(*node_.gpus_at_start);
  ApplySeats(node_.gpus);
}

void GpuPoller::ApplySeats(DriverSample& sample) const {
  if (seats_.empty()) return;
  for (GpuSample& gpu : sample.gpus) {
    const auto seat = std::ranges::find(seats_, gpu.uuid, &GpuSeat::uuid);
    gpu.ordinal = static_cast<int>(seat - seats_.begin());
    gpu.is_visible = seat != seats_.end();
    gpu.is_of_job = gpu.is_visible && seat->is_used;
  }
}

void GpuPoller::Hurry(Duration patience) {
  if (!release_) return;
  release_->wait.give_up_at = std::min(release_->wait.give_up_at, Clock::now() + patience);
  release_->wait.before_restart = false;
}

void GpuPoller::FinishRelease() {
  if (!node_.gpus_at_start) handlers_.news(VramUnenforced{VramUnenforced::Reason::kNeverAnswered});
  stop_waiting_.Cancel();
  ask_again_.Cancel();
  const Release release = std::exchange(release_, std::nullopt).value();
  release.then(release.state);
}

}  // namespace rankrun
