#include <gmock/gmock.h>

#include "base/text.h"
#include "supervisor/diagnose/saves/on_disk.h"

namespace rankrun {
namespace {

// Oldest first. A file has 1 MiB; after a ~ it has 100 bytes, and after a ! it is a cut zip file.
struct Folder {
  explicit Folder(std::string_view names) {
    for (std::string_view name : Words(names)) {
      const char mark = name[0];
      if (mark == '~' || mark == '!') name.remove_prefix(1);
      files[std::string(name)] = {mark == '~' ? 100 : kMiB, std::ssize(files)};
      if (mark == '!') cut.emplace(name);
    }
  }

  Listing files;
  std::set<std::string> cut;
  SealOf seal_of = [this](const std::string& path) {
    return cut.contains(path)        ? Seal::kMissing
           : path.ends_with(".ckpt") ? Seal::kThere
                                     : Seal::kUnknown;
  };
};

TEST(SavesOnDisk, TheLastOfAnEarlierRunIsFoundAsItsScriptWantsIt) {
  const std::pair<const char*, const char*> kCases[] = {
      {"", "none"},
      {"~config.json ~notes.txt train.bin predictions.pt tmp.pt .ckpt.pt.rankrun-torn-1", "none"},
      {"ckpt.pt", "ckpt.pt"},
      {"!ckpt.pt", "none"},
      {"state.pt", "state.pt"},
      {"last.pt best.pt", "last.pt"},
      {"best.pt", "best.pt"},
      {"pretrained.pt", "none"},
      {"model_20.pt optimizer_20.pt", "model_20.pt"},
      {"ckpt_old.pt !ckpt.pt", "ckpt_old.pt"},
      {"epoch_9.pth epoch_10.pth ~last_checkpoint", "epoch_10.pth"},
      {"epoch_9.pth !epoch_10.pth", "epoch_9.pth"},
      {"epoch_9.pth ~epoch_10.pth", "epoch_9.pth"},
      {"run/checkpoint-1.pth.tar run/last.pth.tar run/model_best.pth.tar", "run/last.pth.tar"},
      {"version_0/checkpoints/epoch=0-step=5.ckpt version_0/checkpoints/epoch=1-step=9.ckpt",
       "version_0/checkpoints/epoch=1-step=9.ckpt"},
      {"checkpoint-5/model.safetensors ~checkpoint-5/trainer_state.json model.safetensors",
       "checkpoint-5"},
      {"checkpoint-5/optimizer.pt ~checkpoint-5/trainer_state.json checkpoint-9/optimizer.pt",
       "checkpoint-5"},
      {"checkpoint-5/global_step5/a.pt checkpoint-5/global_step5/b.pt", "checkpoint-5"},
      {"sweep_epochs10/ckpt.pt ~sweep_epochs10/config.json", "sweep_epochs10/ckpt.pt"},
      {"latest/model.pt latest/optim.pt", "latest"},
      {"run/model_10.pt run/model_20.pt", "run/model_20.pt"},
      {"7/__0_0.distcp ~7/.metadata 8/__0_0.distcp", "7"},
      {"__0_0.distcp ~.metadata", ""}};
  for (const auto& [names, last] : kCases) {
    const Folder folder(names);
    EXPECT_EQ(FindLastSave(folder.files, {}, folder.seal_of).value_or("none"), last) << names;
  }
}

TEST(SavesOnDisk, WhatThisRunHasSeenCountsMoreThanNames) {
  const Folder folder("~a1.json ~a2.json model.pt");
  EXPECT_EQ(FindLastSave(folder.files, {.count = 1, .main_file = "a1.json"}, folder.seal_of),
            "a1.json");
  EXPECT_EQ(FindLastSave(folder.files, {.unsure = "a2.json"}, folder.seal_of), "a2.json");
}

TEST(SavesOnDisk, OnlyWhatIsTornAndHasReplacedNothingIsSetAside) {
  const Folder folder(
      "step-1/a.pt step-1/b.pt step-2/a.pt step-3/a.pt step-3/b.pt final/model.pt !new.pt");
  const auto torn = [&](Saves saves) {
    saves.main_file = "step-1/a.pt";
    const std::set<std::string> found = FindTornSaves(folder.files, saves, folder.seal_of);
    return Join({found.begin(), found.end()}, " ");
  };
  EXPECT_EQ(torn({.torn = {"step-2/a.pt"}}), "step-2");
  EXPECT_EQ(torn({.unsure = "step-2"}), "step-2");
  EXPECT_EQ(torn({.unsure = "step-3/b.pt"}), "");
  EXPECT_EQ(torn({.unsure = "new.pt"}), "new.pt");
  EXPECT_EQ(torn({.unsure = "final/model.pt"}), "");
  EXPECT_EQ(torn({.torn = {"step-1/b.pt"}}), "");
  EXPECT_EQ(torn({.torn = {"step-2/a.pt"}, .has_overwritten = true}), "");
}

TEST(SavesOnDisk, ATornFileTakesWithItThePartsThatNeedIt) {
  const auto torn = [](const char* names, const Saves& saves) {
    const Folder folder(names);
    const std::set<std::string> found = FindTornSaves(folder.files, saves, folder.seal_of);
    return Join({found.begin(), found.end()}, " ");
  };
  EXPECT_EQ(
      torn("rank0.pt rank1.pt", {.torn = {"rank1.pt"}, .last_written = {"rank0.pt", "rank1.pt"}}),
      "rank0.pt rank1.pt");
  EXPECT_EQ(torn("model.pt !best.pt", {.last_written = {"model.pt", "best.pt"}}), "best.pt");
  EXPECT_EQ(torn("ckpt_old.pt ckpt.pt", {.main_file = "ckpt.pt", .torn = {"ckpt.pt"}}), "ckpt.pt");
  EXPECT_EQ(
      torn("!ckpt.pt", {.main_file = "ckpt.pt", .torn = {"ckpt.pt"}, .has_overwritten = true}), "");
  EXPECT_EQ(
      torn("e1.ckpt ~e2.ckpt", {.main_file = "e1.ckpt", .torn = {"e2.ckpt"}, .is_short = true}),
      "");
}

TEST(SavesOnDisk, ASmallerLastSaveThatHasItsEndStaysAndSoDoesTheOneBefore) {
  const Folder folder(".a.ckpt.rankrun-previous ~a.ckpt");
  Saves saves{.torn = {"a.ckpt"}, .is_short = true, .has_overwritten = true};
  const KeptFiles kept = FindKeptFiles(folder.files, saves, folder.seal_of);
  EXPECT_TRUE(!kept.are_needed && kept.superseded.empty());
  saves.is_short = false;
  EXPECT_TRUE(FindKeptFiles(folder.files, saves, folder.seal_of).are_needed);
}

TEST(SavesOnDisk, KeptFilesComeBackTogetherIfAnySuccessorIsTorn) {
  const auto verdict = [](const std::string& names, const Saves& saves = {}) {
    const Folder folder(".a.pt.rankrun-previous .b.pt.rankrun-previous " + names);
    const KeptFiles kept = FindKeptFiles(folder.files, saves, folder.seal_of);
    return kept.are_needed ? Join(kept.paths, " ") : "";
  };
  EXPECT_EQ(verdict("a.pt b.pt"), "");
  EXPECT_EQ(verdict("!a.pt b.pt"), "b.pt a.pt");
  EXPECT_EQ(verdict("a.pt ~b.pt"), "a.pt b.pt");
  EXPECT_EQ(verdict("a.pt"), "a.pt b.pt");
  EXPECT_NE(verdict("a.pt b.pt", {.unsure = "a.pt", .has_overwritten = true}), "");
}

}  // namespace
}  // namespace rankrun
