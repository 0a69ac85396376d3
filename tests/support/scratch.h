#pragma once

#include <gtest/gtest.h>

#include <string>

#include "base/files.h"
#include "base/random.h"

namespace rankrun {

// A folder of fixture files that lasts for one test.
class Scratch {
 public:
  Scratch() { EXPECT_TRUE(MakeFolders(path_)); }
  Scratch(const Scratch&) = delete;
  ~Scratch() { RemoveTree(path_); }

  const std::string& path() const { return path_; }

  void Write(const std::string& name, const std::string& text) const {
    const std::string file = path_ + "/" + name;
    EXPECT_TRUE(MakeFolders(ParentOf(file)) && WriteFileAtomically(file, text));
  }

 private:
  std::string path_ = testing::TempDir() + "rankrun-test-" + RandomName(8);
};

}  // namespace rankrun
