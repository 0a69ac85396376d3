#pragma once

#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "base/result.h"

namespace rankrun {

// Reads one HTTP/1 response as its bytes come. It is Beast underneath, whose headers stay in
// http.cc.
class HttpResponseReader {
 public:
  HttpResponseReader();
  ~HttpResponseReader();

  // Returns the part of the body that these bytes complete.
  Result<std::string> Add(std::string_view bytes);
  bool done() const;
  // 0 until the header is whole.
  int status() const;

 private:
  struct Impl;
  std::unique_ptr<Impl> impl_;
};

struct HttpRequest {
  std::string method;
  std::string path;  // without its query
};

// Nothing while its header is not whole.
Result<std::optional<HttpRequest>> ParseHttpRequest(std::string_view bytes);
// One that closes the connection.
std::string FormatHttpResponse(int status, std::string_view type, std::string_view body,
                               bool sends_body);

std::string ToBase64(std::string_view bytes);
std::string FromBase64(std::string_view text);

}  // namespace rankrun
