#include "gpucheck/store_client.h"

#include "host/net/net.h"
#include "rendezvous/store/store_protocol.h"

namespace rankrun {

Result<StoreClient> StoreClient::Connect(const std::string& host, uint16_t port) {
  const Result<std::vector<Address>> addresses = LookUpHost(host, port);
  Error error = addresses ? Error() : addresses.error();
  for (const Address& address : addresses.value_or({})) {
    Fd fd(socket(address.family(), SOCK_STREAM | SOCK_CLOEXEC, 0));
    if (connect(fd.get(), address.get(), address.length()) == 0 &&
        WriteAll(fd.get(), kStoreHandshake)) {
      return StoreClient(std::move(fd));
    }
    error = {std::strerror(errno)};
  }
  return Fail("cannot reach the store at {}: {}", FormatEndpoint(host, port), error.message);
}

Status StoreClient::Set(std::string_view key, std::string_view value) {
  std::string request;
  PutNumber(request, StoreOp::kSet);
  PutBytes(request, key);
  PutBytes(request, value);
  return WriteAll(socket_.get(), request);
}

Result<std::string> StoreClient::AwaitValue(std::string_view key) {
  std::string wait;
  PutNumber(wait, StoreOp::kWait);
  PutNumber<uint64_t>(wait, 1);
  PutBytes(wait, key);
  RANKRUN_TRY(WriteAll(socket_.get(), wait));
  RANKRUN_TRY(Read(1));
  std::string get;
  PutNumber(get, StoreOp::kGet);
  PutBytes(get, key);
  RANKRUN_TRY(WriteAll(socket_.get(), get));
  uint64_t length = 0;
  RANKRUN_ASSIGN(const std::string head, Read(sizeof length));
  std::memcpy(&length, head.data(), sizeof length);
  return Read(std::min<uint64_t>(length, kMaxStoreValue));
}

Result<std::string> StoreClient::Read(size_t length) {
  std::string bytes(length, '\0');
  if (recv(socket_.get(), bytes.data(), length, MSG_WAITALL) == std::ssize(bytes)) return bytes;
  return Fail("the store closed its connection");
}

}  // namespace rankrun
