#include "rendezvous/builtin/endpoint_file.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <future>

#include "base/files.h"
#include "base/json_fields.h"
#include "base/sha256.h"
#include "base/text.h"
#include "base/thread.h"

namespace rankrun {
namespace {

std::string PathFor(const RendezvousSpec& spec) {
  return fmt::format("{}.rankrun-{}", spec.host, ToHex(Sha256(spec.job)).substr(0, 12));
}

}  // namespace

Result<EndpointFile> EndpointFile::Claim(const RendezvousSpec& spec) {
  const std::string path = PathFor(spec);
  RANKRUN_ASSIGN(Fd file, Open(path, O_RDWR | O_CREAT | O_NOFOLLOW, 0600));
  if (flock(file.get(), LOCK_EX | LOCK_NB) != 0) {
    return FailWithErrno("cannot lock {}", Printable(path));
  }
  // The last host may have removed it between the open and the lock.
  struct stat opened {};
  struct stat named {};
  if (fstat(file.get(), &opened) != 0 || lstat(path.c_str(), &named) != 0 ||
      opened.st_ino != named.st_ino) {
    return Error{"its host has just left", EWOULDBLOCK};
  }
  return EndpointFile(path, std::move(file));
}

std::vector<Address> EndpointFile::Read(const RendezvousSpec& spec) {
  const Json sign = Json::Parse(ReadFile(PathFor(spec), 64 * kKiB).value_or("")).value_or({});
  std::vector<Address> addresses;
  for (const std::string& host : sign["hosts"].texts()) {
    if (const auto address = Address::Parse(host, Decoded<uint16_t>(sign["port"]))) {
      addresses.push_back(*address);
    }
  }
  return addresses;
}

EndpointFile::~EndpointFile() {
  if (!file_) return;
  // The next host needs the lock to be free, but a dead disk must not hold this launcher up.
  const auto removed = std::make_shared<std::promise<void>>();
  const std::future<void> done = removed->get_future();
  const auto remove = [removed, path = path_, file = std::make_shared<Fd>(std::move(file_))] {
    unlink(path.c_str());
    file->Reset();
    removed->set_value();
  };
  if (!StartThread(remove)) remove();
  done.wait_for(1s);
}

Status EndpointFile::Point(const std::vector<std::string>& hosts, uint16_t port) {
  const Json sign = Json::Object{{"version", kProtocolVersion}, {"hosts", hosts}, {"port", port}};
  if (ftruncate(file_.get(), 0) != 0 || !WriteAll(file_.get(), sign.Pretty()) ||
      fsync(file_.get()) != 0) {
    return FailWithErrno("cannot write {}", Printable(path_));
  }
  return kOk;
}

}  // namespace rankrun
