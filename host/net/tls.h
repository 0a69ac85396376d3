#pragma once

#include <memory>
#include <string>
#include <string_view>

#include "base/result.h"

struct ssl_st;

namespace rankrun {

// Paths of PEM files. Without `authority`, the system's certificates are trusted.
struct TlsFiles {
  std::string authority;
  std::string certificate;
  std::string key;
};

// The client's end of TLS on a non-blocking socket. OpenSSL 1.1 or 3 is loaded at first use, so
// that no other run needs it or pays for loading it.
class TlsClient {
 public:
  struct Context;
  static Result<std::shared_ptr<Context>> MakeContext(const TlsFiles& files);

  // The server must show a certificate for `host`.
  TlsClient(const Context& context, int socket_fd, const std::string& host);
  TlsClient(const TlsClient&) = delete;
  ~TlsClient();

  // As send and recv do. Error::number is EAGAIN if the socket is not ready, and EPROTO if trying
  // again cannot help.
  Result<size_t> Write(std::string_view bytes);
  Result<size_t> Read(char* bytes, size_t most);
  // After EAGAIN: whether it waits for room to write, and not for input.
  bool wants_output() const { return wants_output_; }

 private:
  Result<size_t> Outcome(int returned);

  ssl_st* session_;
  bool wants_output_ = false;
};

}  // namespace rankrun
