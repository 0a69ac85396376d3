#pragma once

#include <gtest/gtest.h>
#include <rapidcheck.h>
#include <rapidcheck/detail/TestListenerAdapter.h>

#include <sstream>

namespace rankrun {

// Checks a RapidCheck property on a fixed seed, so that a failure repeats.
template <typename Property>
void ExpectProperty(int cases, Property property) {
  rc::detail::TestParams params;
  params.seed = 20261225;
  params.maxSuccess = cases;
  rc::detail::TestListenerAdapter quiet;
  const rc::detail::TestResult result =
      rc::detail::checkTestable(property, rc::detail::TestMetadata(), params, quiet,
                                std::unordered_map<std::string, rc::detail::Reproduce>());
  std::ostringstream message;
  rc::detail::printResultMessage(result, message);
  EXPECT_TRUE(result.template is<rc::detail::SuccessResult>()) << message.str();
}

inline int Pick(int from, int below) {
  return *rc::gen::resize(100, rc::gen::inRange(from, below));
}

}  // namespace rankrun
