#include "base/http.h"

#include <boost/beast/core/detail/base64.hpp>
#include <boost/beast/http/parser.hpp>
#include <boost/beast/http/string_body.hpp>

#include <utility>

namespace rankrun {

namespace http = boost::beast::http;
namespace base64 = boost::beast::detail::base64;

struct HttpResponseReader::Impl {
  http::response_parser<http::string_body> parser;
  std::string unparsed;
};

HttpResponseReader::HttpResponseReader() : impl_(std::make_unique<Impl>()) {
  impl_->parser.body_limit(UINT64_MAX);  // a watch never ends, and its reader bounds each line
}

HttpResponseReader::~HttpResponseReader() = default;

Result<std::string> HttpResponseReader::Add(std::string_view bytes) {
  constexpr size_t kLongestHeader = 64 << 10;
  constexpr uint64_t kLongestWholeBody = 256 << 20;
  auto& [parser, unparsed] = *impl_;
  unparsed += bytes;
  while (!unparsed.empty() && !parser.is_done()) {
    parser.eager(parser.is_header_done());  // or the body is reserved before its size is checked
    boost::system::error_code error;
    unparsed.erase(0, parser.put(boost::asio::buffer(std::as_const(unparsed)), error));
    if (error == http::error::need_more && unparsed.size() < kLongestHeader) break;
    if (error) return Fail("its answer is not HTTP ({})", error.message());
    if (parser.is_header_done() && parser.content_length().value_or(0) > kLongestWholeBody) {
      return Fail("its answer is too long");
    }
  }
  return std::exchange(parser.get().body(), {});
}

bool HttpResponseReader::done() const { return impl_->parser.is_done(); }

int HttpResponseReader::status() const {
  return impl_->parser.is_header_done() ? static_cast<int>(impl_->parser.get().result_int()) : 0;
}

Result<std::optional<HttpRequest>> ParseHttpRequest(std::string_view bytes) {
  http::request_parser<http::string_body> parser;
  boost::system::error_code error;
  parser.put(boost::asio::buffer(bytes.data(), bytes.size()), error);
  if (error == http::error::need_more) return std::optional<HttpRequest>();
  if (error) return Fail("it is not HTTP ({})", error.message());
  const std::string target(parser.get().target());
  return std::optional(
      HttpRequest{std::string(parser.get().method_string()), target.substr(0, target.find('?'))});
}

std::string FormatHttpResponse(int status, std::string_view type, std::string_view body,
                               bool sends_body) {
  return fmt::format(
      "HTTP/1.1 {} {}\r\nContent-Type: {}\r\nContent-Length: {}\r\nConnection: close\r\n\r\n{}",
      status, std::string(http::obsolete_reason(http::int_to_status(status))), type, body.size(),
      sends_body ? body : "");
}

std::string ToBase64(std::string_view bytes) {
  std::string text(base64::encoded_size(bytes.size()), '\0');
  text.resize(base64::encode(text.data(), bytes.data(), bytes.size()));
  return text;
}

std::string FromBase64(std::string_view text) {
  std::string bytes(text.size(), '\0');
  bytes.resize(base64::decode(bytes.data(), text.data(), text.size()).first);
  return bytes;
}

}  // namespace rankrun
