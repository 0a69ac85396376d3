#include "host/tls.h"

#include <dlfcn.h>

#include <algorithm>

#include "base/text.h"
#include "host/net.h"

namespace rankrun {
namespace {

// From OpenSSL's headers, the same in 1.1 and 3.
constexpr int kPem = 1;
constexpr int kVerifyPeer = 1;
constexpr int kErrorOfProtocol = 1;
constexpr int kWantRead = 2;
constexpr int kWantWrite = 3;
constexpr int kSetMode = 33;
constexpr long kPartialWritesFromMovingBuffer = 3;
constexpr int kSetServerName = 55;

void* Library() {
  static void* const kLibrary = [] {
    for (const char* name : {"libssl.so.3", "libssl.so.1.1", "libssl.so"}) {
      void* library = dlopen(name, RTLD_NOW);
      if (library != nullptr && dlsym(library, "TLS_client_method") != nullptr) return library;
    }
    return static_cast<void*>(nullptr);
  }();
  return kLibrary;
}

// The arguments must have exactly the types of the function's parameters.
template <typename Returned = int, typename... Arguments>
Returned Call(const char* name, Arguments... arguments) {
  return reinterpret_cast<Returned (*)(Arguments...)>(dlsym(Library(), name))(arguments...);
}

std::string TakeReason() {
  const auto code = Call<unsigned long>("ERR_get_error");
  Call<void>("ERR_clear_error");
  const auto* reason = Call<const char*>("ERR_reason_error_string", code);
  return reason != nullptr ? reason : "OpenSSL gives no reason";
}

}  // namespace

struct TlsClient::Context {
  ~Context() { Call<void>("SSL_CTX_free", handle); }
  void* handle = Call<void*>("SSL_CTX_new", Call<void*>("TLS_client_method"));
};

Result<std::shared_ptr<TlsClient::Context>> TlsClient::MakeContext(const TlsFiles& files) {
  if (Library() == nullptr) {
    return Fail("TLS needs OpenSSL's libssl.so.3 or 1.1; install it, or set LD_LIBRARY_PATH");
  }
  auto context = std::make_shared<Context>();
  void* handle = context->handle;
  if (handle == nullptr) return Fail("cannot set up TLS: {}", TakeReason());
  const char* none = nullptr;
  Call<void>("SSL_CTX_set_verify", handle, kVerifyPeer, none);
  // An encrypted key must fail, and not ask for its passphrase on the terminal.
  Call<void>("SSL_CTX_set_default_passwd_cb_userdata", handle, "");
  const auto unusable = [](const char* what, const std::string& path) {
    return Fail("{} is not {} in PEM form ({})", Quoted(path), what, TakeReason());
  };
  if (files.authority.empty()) {
    Call("SSL_CTX_set_default_verify_paths", handle);
  } else if (Call("SSL_CTX_load_verify_locations", handle, files.authority.c_str(), none) != 1) {
    return unusable("a CA certificate", files.authority);
  }
  if (files.certificate.empty()) return context;
  if (Call("SSL_CTX_use_certificate_chain_file", handle, files.certificate.c_str()) != 1) {
    return unusable("a certificate", files.certificate);
  }
  const std::string& key = files.key.empty() ? files.certificate : files.key;
  if (Call("SSL_CTX_use_PrivateKey_file", handle, key.c_str(), kPem) != 1) {
    return unusable("that certificate's unencrypted key", key);
  }
  return context;
}

TlsClient::TlsClient(const Context& context, int socket_fd, const std::string& host)
    : session_(Call<void*>("SSL_new", context.handle)) {
  if (session_ == nullptr) throw std::bad_alloc();
  Call("SSL_set_fd", session_, socket_fd);
  Call<long>("SSL_ctrl", session_, kSetMode, kPartialWritesFromMovingBuffer, "");
  void* checks = Call<void*>("SSL_get0_param", session_);
  if (!Address::Parse(host, 0) ||
      Call("X509_VERIFY_PARAM_set1_ip_asc", checks, host.c_str()) != 1) {
    Call("X509_VERIFY_PARAM_set1_host", checks, host.c_str(), host.size());
    Call<long>("SSL_ctrl", session_, kSetServerName, 0L, host.c_str());
  }
  Call<void>("SSL_set_connect_state", session_);
}

TlsClient::~TlsClient() { Call<void>("SSL_free", session_); }

Result<size_t> TlsClient::Write(std::string_view bytes) {
  const auto length = static_cast<int>(std::min<size_t>(bytes.size(), 1 << 20));
  return Outcome(Call("SSL_write", session_, bytes.data(), length));
}

Result<size_t> TlsClient::Read(char* bytes, size_t most) {
  return Outcome(Call("SSL_read", session_, bytes, static_cast<int>(most)));
}

Result<size_t> TlsClient::Outcome(int returned) {
  if (returned > 0) return static_cast<size_t>(returned);
  const int error = Call("SSL_get_error", session_, returned);
  wants_output_ = error == kWantWrite;
  if (error == kWantRead || error == kWantWrite) return Error{.number = EAGAIN};
  const std::string reason = TakeReason();
  if (error != kErrorOfProtocol || Contains(reason, "unexpected eof")) return size_t{0};
  const long verdict = Call<long>("SSL_get_verify_result", session_);
  return Error{verdict != 0
                   ? fmt::format("its certificate is not trusted ({})",
                                 Call<const char*>("X509_verify_cert_error_string", verdict))
                   : fmt::format("TLS failed ({})", reason),
               EPROTO};
}

}  // namespace rankrun
