#include "rendezvous/store/store.h"

#include "tests/support/property.h"

namespace rankrun {
namespace {

std::string RequestOf(int opcode, const std::vector<std::string>& fields) {
  std::string bytes(1, static_cast<char>(opcode));
  for (const std::string& field : fields) PutBytes(bytes, field);
  return bytes;
}

TEST(StoreProtocol, ARequestMayBeSplitAnywhere) {
  const std::string bytes = RequestOf(2, {"key", "old", "new"});
  for (size_t length = 0; length < bytes.size(); ++length) {
    StoreDialect dialect = StoreDialect::kCurrent;
    const ParsedRequest parsed =
        ParseStoreRequest(std::string_view(bytes).substr(0, length), dialect);
    EXPECT_TRUE(!parsed.request && parsed.error.empty());
    EXPECT_TRUE(parsed.length > length && parsed.length <= bytes.size());
  }
}

TEST(StoreProtocol, OpcodeEightTellsTheOldDialectsApart) {
  StoreDialect dialect = StoreDialect::kUnknown;
  EXPECT_TRUE(ParseStoreRequest(RequestOf(8, {"key"}), dialect).ambiguous);
  EXPECT_EQ(ParseStoreRequest(RequestOf(8, {"key", "more"}), dialect).request->op,
            StoreOp::kAppend);
  EXPECT_FALSE(ParseStoreRequest(RequestOf(8, {"key"}), dialect).ambiguous);
  dialect = StoreDialect::kTorch20;
  EXPECT_EQ(ParseStoreRequest(RequestOf(8, {"key"}), dialect).request->op, StoreOp::kDelete);
}

TEST(StoreProtocol, AnyBytesAreServedRefusedOrAwaited) {
  ExpectProperty(2000, [] {
    const auto bytes = static_cast<char>(Pick(0, 20)) +
                       *rc::gen::container<std::string>(
                           rc::gen::weightedElement<char>({{12, 0}, {2, 1}, {1, -1}}));
    auto dialect = static_cast<StoreDialect>(Pick(0, 5));
    const ParsedRequest parsed = ParseStoreRequest(bytes, dialect);
    if (parsed.request) {
      RC_ASSERT(parsed.length <= bytes.size());
      (void)Store([](auto, auto) {}).Handle(0, *parsed.request);
    } else {
      RC_ASSERT(!parsed.error.empty() ||
                (parsed.length > bytes.size() && parsed.length <= kMaxStoreMessage));
    }
  });
}

class StoreTest : public testing::Test {
 protected:
  bool Do(Store::Client client, const StoreRequest& request) {
    return static_cast<bool>(store_.Handle(client, request));
  }

  std::map<Store::Client, std::string> sent_;
  Store store_{[this](Store::Client client, std::string_view bytes) { sent_[client] += bytes; },
               1000};
  const std::string done_{'\0'};
};

TEST_F(StoreTest, AWaitEndsWithItsLastKey) {
  Do(1, {StoreOp::kWait, {"a", "b"}});
  Do(2, {StoreOp::kSet, {"b"}, {""}});
  EXPECT_EQ(sent_[1], "");
  Do(2, {StoreOp::kAppend, {"a"}, {"x"}});
  EXPECT_EQ(sent_[1], done_);
}

TEST_F(StoreTest, ACancelledWaitIsNeverAnswered) {
  Do(1, {StoreOp::kWait, {"a"}});
  Do(1, {StoreOp::kCancelWait});
  Do(2, {StoreOp::kSet, {"a"}, {""}});
  EXPECT_EQ(sent_[1], "\1");
}

TEST_F(StoreTest, ABarrierOpensForAllAtOnce) {
  for (const int client : {1, 2}) Do(client, {StoreOp::kBarrier, {"b"}, {}, 3});
  EXPECT_TRUE(sent_.empty());
  Do(3, {StoreOp::kBarrier, {"b"}, {}, 3});
  for (const int client : {1, 2, 3}) EXPECT_EQ(sent_[client], done_);
}

TEST_F(StoreTest, APushWakesOneWaiter) {
  for (const int client : {1, 2}) Do(client, {StoreOp::kWait, {"q"}});
  Do(3, {StoreOp::kQueuePush, {"q"}, {"x"}});
  EXPECT_EQ(sent_[1] + sent_[2], done_);
}

TEST_F(StoreTest, ItsSizeIsBounded) {
  const std::string large(600, 'x');
  EXPECT_TRUE(Do(1, {StoreOp::kSet, {"a"}, {large}}));
  EXPECT_TRUE(Do(1, {StoreOp::kSet, {"a"}, {large}}));
  EXPECT_FALSE(Do(1, {StoreOp::kQueuePush, {"b"}, {large}}));
  EXPECT_FALSE(Do(1, {StoreOp::kAdd, {"a"}, {}, 1}));
  Do(1, {StoreOp::kDelete, {"a"}});
  EXPECT_TRUE(Do(1, {StoreOp::kQueuePush, {"b"}, {large}}));
}

TEST(StoreProtocol, AListThatComesByteByByteIsParsedAsAWholeOne) {
  std::string bytes(1, static_cast<char>(StoreOp::kMultiSet));
  PutNumber<uint64_t>(bytes, 3);
  for (const char* field : {"a", "1", "bb", "", "c", "333"}) PutBytes(bytes, field);
  StoreDialect dialect = StoreDialect::kCurrent;
  ListProgress progress;
  for (size_t length = 0; length < bytes.size(); ++length)
    EXPECT_FALSE(
        ParseStoreRequest(std::string_view(bytes).substr(0, length), dialect, &progress).request);
  EXPECT_EQ(progress.entries, 2);
  const ParsedRequest parsed = ParseStoreRequest(bytes, dialect, &progress);
  EXPECT_EQ(parsed.request->values, (std::vector<std::string_view>{"1", "", "333"}));
  EXPECT_EQ(progress.entries, 0);
}

TEST(Store, AWaitTakesRoomUntilItEnds) {
  Store store([](auto, auto) {}, 3000);
  const std::string key(1000, 'k');
  const StoreRequest wait{StoreOp::kWait, {key}};
  EXPECT_TRUE(store.Handle(1, wait) && store.Handle(2, wait));
  EXPECT_FALSE(store.Handle(3, wait));
  store.Forget(1);
  EXPECT_TRUE(store.Handle(1, {StoreOp::kSet, {key}, {"v"}}));
  EXPECT_EQ(store.parked(), 0);
}

}  // namespace
}  // namespace rankrun
