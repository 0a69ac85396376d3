// Says why it dies, in the way that its argument names, and aborts.

#undef NDEBUG
#include <sys/uio.h>
#include <unistd.h>

#include <cassert>
#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <iostream>
#include <stdexcept>
#include <string>

int main(int /*count*/, char** arguments) {  // NOLINT(bugprone-exception-escape)
  const std::string way = arguments[1];
  std::string text = "the valve is stuck";
  const iovec parts[] = {{text.data(), 4}, {text.data() + 4, text.size() - 4}};
  errno = EBUSY;
  if (way == "fprintf") fprintf(stderr, "the %s is %s\n", "valve", text.c_str() + 13);
  if (way == "fputs") fputs(text.c_str(), stderr);
  if (way == "cerr") std::cerr << "the valve" << ' ' << "is stuck" << std::endl;
  if (way == "perror") perror(text.c_str());
  if (way == "write" && write(STDERR_FILENO, text.data(), text.size()) < 0) return 1;
  if (way == "writev" && writev(STDERR_FILENO, parts, 2) < 0) return 1;
  if (way == "throw") throw std::runtime_error(text);
  assert(way != "assert" && "the valve is stuck");
  abort();
}
