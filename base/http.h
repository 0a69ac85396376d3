#pragma once

#include <memory>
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

std::string ToBase64(std::string_view bytes);
std::string FromBase64(std::string_view text);

}  // namespace rankrun
