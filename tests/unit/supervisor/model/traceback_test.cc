#include "supervisor/model/traceback.h"

#include <gtest/gtest.h>

#include "supervisor/model/stacks.h"

namespace rankrun {
namespace {

TEST(Traceback, TheUsersCodeIsWhatIsNotInstalled) {
  const std::pair<const char*, const char*> kCases[] = {
      {"/home/me/torch/distributed/train.py", ""},
      {"/home/me/my-packages/train.py", ""},
      {"train.py", ""},
      {"<string>", ""},
      {"/env/lib/python3.12/site-packages/torch/nn/init.py", "torch"},
      {"/usr/local/lib/python3.10/dist-packages/six.py", "six"},
      {"/usr/lib64/python3.9/subprocess.py", "Python"},
      {"<frozen runpy>", "Python"}};
  for (const auto& [file, library] : kCases) EXPECT_EQ(LibraryOf(file), library) << file;
}

TEST(Traceback, IsSummedUpByItsError) {
  const std::pair<const char*, const char*> kCases[] = {
      {"Traceback:\n  File \"/a/t.py\", line 2, in f\n    x()\nKeyError: 'a'", "KeyError: 'a'"},
      {"Traceback:\n  File \"t.py\", line 2, in f\nRuntimeError: CUDA error: x\nCompile with DSA",
       "RuntimeError: CUDA error: x"},
      {"Fatal Python error: Segmentation fault\n\nStack (most recent call first):\n"
       "  File \"/usr/lib/python3.11/ctypes/__init__.py\", line 5 in string_at\n"
       "  File \"/a/t.py\", line 7 in f\n  File \"/a/t.py\", line 9 in <module>",
       "Segmentation fault at t.py:7"},
      {"starting\nout of disk", "out of disk"}};
  for (const auto& [traceback, line] : kCases) EXPECT_EQ(ErrorLineOf(traceback), line);
  EXPECT_EQ(PlaceIn("  File \"t.py\", line 9, in <module>\n  File \"t.py\", line 2, in f\nError"),
            "t.py:2");
}

}  // namespace
}  // namespace rankrun
