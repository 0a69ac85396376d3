#include "supervisor/diagnose/saves/names.h"

#include <algorithm>
#include <numeric>

#include "base/text.h"

namespace rankrun {

namespace {

constexpr const char* kDigits = "0123456789";
using Texts = std::initializer_list<const char*>;

bool EndsWithAny(const std::string& path, Texts endings) {
  return std::ranges::any_of(
      endings, [lower = ToLower(path)](const char* ending) { return lower.ends_with(ending); });
}

bool ContainsAny(const std::string& path, Texts words) {
  return std::ranges::any_of(
      words, [lower = "/" + ToLower(path)](const char* word) { return Contains(lower, word); });
}

bool SoundsLikeOtherOutput(const std::string& path) {
  return ContainsAny(LastPartOf(path),
                     {"pred", "sample", "eval", "embed", "feat", "logit", "cache"});
}

}  // namespace

std::string FolderOf(const std::string& path) { return path.substr(0, path.rfind('/') + 1); }

std::string LastPartOf(const std::string& path) { return path.substr(FolderOf(path).size()); }

std::string RoleOf(const std::string& path) {
  std::string role;
  for (const char next : path) {
    const bool is_digit = next >= '0' && next <= '9';
    if (!is_digit || !role.ends_with('#')) role += is_digit ? '#' : next;
  }
  return role;
}

std::vector<int64_t> NumbersIn(const std::string& path) {
  std::vector<int64_t> numbers;
  for (size_t at = path.find_first_of(kDigits); at != std::string::npos;) {
    const size_t end = path.find_first_not_of(kDigits, at);
    numbers.push_back(ToNumber<int32_t>(path.substr(at, end - at)).value_or(0));
    at = path.find_first_of(kDigits, end);
  }
  return numbers;
}

bool IsWithin(const std::string& path, const std::string& other) {
  return path.starts_with(other) && (path.size() == other.size() || path[other.size()] == '/');
}

bool IsNextShard(const std::string& path, const std::string& other) {
  const auto sum = [](const std::vector<int64_t>& all) {
    return std::reduce(all.begin(), all.end());
  };
  return FolderOf(path) == FolderOf(other) && sum(NumbersIn(path)) == sum(NumbersIn(other)) + 1;
}

bool IsLog(const std::string& path) {
  return ContainsAny(path, {"tfevents", "/__pycache__/", "/wandb/"}) ||
         EndsWithAny(path, {".log", ".out",  ".err",   ".csv", ".tsv",  ".jsonl", ".yaml",
                            ".yml", ".lock", ".wandb", ".png", ".jpg",  ".jpeg",  ".gif",
                            ".svg", ".pdf",  ".wav",   ".mp4", ".html", ".py",    ".pyc"});
}

bool IsTextOrTable(const std::string& path) {
  return EndsWithAny(path, {".json", ".txt", ".md", ".toml", ".npy", ".npz", ".parquet", ".arrow"});
}

bool SoundsUnfinished(const std::string& path) {
  return ContainsAny(path, {"tmp", ".temp", "partial", "incomplete"});
}

bool SoundsLikeCheckpoint(const std::string& path) {
  return ContainsAny(path, {"ckpt", "checkpoint", "snapshot", "last", "latest", "epoch", "step",
                            "iter", "model", "weights", "best"}) &&
         !SoundsLikeOtherOutput(path);
}

bool SoundsLikeWeights(const std::string& path) {
  if (ContainsAny(path, {"/."}) || SoundsUnfinished(path) || SoundsLikeOtherOutput(path) ||
      IsLog(path) ||
      ContainsAny(LastPartOf(path), {"pretrain", "teacher", "vocab", "token", "dataset"}))
    return false;
  return EndsWithAny(path, {".pt", ".pth", ".ckpt", ".pth.tar", ".safetensors", ".distcp"}) ||
         (ContainsAny(LastPartOf(path), {"ckpt", "checkpoint", "snapshot"}) &&
          !ContainsAny(LastPartOf(path), {"config", "args"})) ||
         (SoundsLikeCheckpoint(path) && !IsTextOrTable(path));
}

bool IsWholeByItself(const std::string& path) {
  const std::string name = LastPartOf(path);
  return ContainsAny(name, {"best"}) ||
         (ContainsAny(name, {"ckpt", "checkpoint", "snapshot", "last", "latest", "epoch", "step",
                             "iter"}) &&
          !IsShard(name) &&
          !ContainsAny(name, {"opt", "sched", "model", "weights", "ema", "rng", "state", "scaler",
                              "gen", "disc"}));
}

bool IsSideFile(const std::string& path) {
  return ContainsAny(LastPartOf(path), {"best", "optim"});
}

bool IsShard(const std::string& path) {
  return ContainsAny(LastPartOf(path), {"rank", "shard", "-of-"});
}

bool IsLoadedByFolder(const std::string& path) {
  return EndsWithAny(path, {".distcp"}) ||
         (!FolderOf(path).empty() &&
          ContainsAny(LastPartOf(path),
                      {"/model.safetensors", "/model-0", "/pytorch_model", "/adapter_model"}));
}

bool IsNamedAfterStep(const std::string& name) {
  std::string rest = RoleOf(ToLower(name));
  for (const char* word :
       {"checkpoint", "ckpt", "snapshot", "global", "step", "epoch", "iteration", "iter", "save"})
    rest = ReplaceAll(rest, word, "");
  return Contains(rest, "#") && rest.size() < RoleOf(name).size() &&
         rest.find_first_not_of("#-_=.") == std::string::npos;
}

}  // namespace rankrun
