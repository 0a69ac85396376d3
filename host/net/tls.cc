#include "host/net/tls.h"

#include <dlfcn.h>
#include <openssl/err.h>
#include <openssl/ssl.h>

#include <algorithm>

#include "base/text.h"
#include "host/net/net.h"

namespace rankrun {
namespace {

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

// That function of the loaded library, with the type that OpenSSL's headers give it.
#define LIBSSL(function) reinterpret_cast<decltype(&(function))>(dlsym(Library(), #function))

std::string TakeReason() {
  const auto code = LIBSSL(ERR_get_error)();
  LIBSSL(ERR_clear_error)();
  const auto* reason = LIBSSL(ERR_reason_error_string)(code);
  return reason != nullptr ? reason : "OpenSSL gives no reason";
}

}  // namespace

struct TlsClient::Context {
  ~Context() { LIBSSL(SSL_CTX_free)(handle); }
  SSL_CTX* handle = LIBSSL(SSL_CTX_new)(LIBSSL(TLS_client_method)());
};

Result<std::shared_ptr<TlsClient::Context>> TlsClient::MakeContext(const TlsFiles& files) {
  if (Library() == nullptr) {
    return Fail("TLS needs OpenSSL's libssl.so.3 or 1.1; install it, or set LD_LIBRARY_PATH");
  }
  auto context = std::make_shared<Context>();
  SSL_CTX* handle = context->handle;
  if (handle == nullptr) return Fail("cannot set up TLS: {}", TakeReason());
  LIBSSL(SSL_CTX_set_verify)(handle, SSL_VERIFY_PEER, nullptr);
  // An encrypted key must fail, and not ask for its passphrase on the terminal.
  LIBSSL(SSL_CTX_set_default_passwd_cb_userdata)(handle, const_cast<char*>(""));
  const auto unusable = [](const char* what, const std::string& path) {
    return Fail("{} is not {} in PEM form ({})", Quoted(path), what, TakeReason());
  };
  if (files.authority.empty()) {
    LIBSSL(SSL_CTX_set_default_verify_paths)(handle);
  } else if (LIBSSL(SSL_CTX_load_verify_locations)(handle, files.authority.c_str(), nullptr) != 1) {
    return unusable("a CA certificate", files.authority);
  }
  if (files.certificate.empty()) return context;
  if (LIBSSL(SSL_CTX_use_certificate_chain_file)(handle, files.certificate.c_str()) != 1) {
    return unusable("a certificate", files.certificate);
  }
  const std::string& key = files.key.empty() ? files.certificate : files.key;
  if (LIBSSL(SSL_CTX_use_PrivateKey_file)(handle, key.c_str(), SSL_FILETYPE_PEM) != 1) {
    return unusable("that certificate's unencrypted key", key);
  }
  return context;
}

TlsClient::TlsClient(const Context& context, int socket_fd, const std::string& host)
    : session_(LIBSSL(SSL_new)(context.handle)) {
  if (session_ == nullptr) throw std::bad_alloc();
  LIBSSL(SSL_set_fd)(session_, socket_fd);
  LIBSSL(SSL_ctrl)
  (session_, SSL_CTRL_MODE, SSL_MODE_ENABLE_PARTIAL_WRITE | SSL_MODE_ACCEPT_MOVING_WRITE_BUFFER,
   nullptr);
  X509_VERIFY_PARAM* checks = LIBSSL(SSL_get0_param)(session_);
  if (!Address::Parse(host, 0) ||
      LIBSSL(X509_VERIFY_PARAM_set1_ip_asc)(checks, host.c_str()) != 1) {
    LIBSSL(X509_VERIFY_PARAM_set1_host)(checks, host.c_str(), host.size());
    LIBSSL(SSL_ctrl)
    (session_, SSL_CTRL_SET_TLSEXT_HOSTNAME, TLSEXT_NAMETYPE_host_name,
     const_cast<char*>(host.c_str()));
  }
  LIBSSL(SSL_set_connect_state)(session_);
}

TlsClient::~TlsClient() { LIBSSL(SSL_free)(session_); }

Result<size_t> TlsClient::Write(std::string_view bytes) {
  const auto length = static_cast<int>(std::min<size_t>(bytes.size(), 1 << 20));
  return Outcome(LIBSSL(SSL_write)(session_, bytes.data(), length));
}

Result<size_t> TlsClient::Read(char* bytes, size_t most) {
  return Outcome(LIBSSL(SSL_read)(session_, bytes, static_cast<int>(most)));
}

Result<size_t> TlsClient::Outcome(int returned) {
  if (returned > 0) return static_cast<size_t>(returned);
  const int error = LIBSSL(SSL_get_error)(session_, returned);
  wants_output_ = error == SSL_ERROR_WANT_WRITE;
  if (error == SSL_ERROR_WANT_READ || error == SSL_ERROR_WANT_WRITE) return Error{.number = EAGAIN};
  const std::string reason = TakeReason();
  if (error != SSL_ERROR_SSL || Contains(reason, "unexpected eof")) return size_t{0};
  const long verdict = LIBSSL(SSL_get_verify_result)(session_);
  return Error{verdict != 0 ? fmt::format("its certificate is not trusted ({})",
                                          LIBSSL(X509_verify_cert_error_string)(verdict))
                            : fmt::format("TLS failed ({})", reason),
               EPROTO};
}

}  // namespace rankrun
