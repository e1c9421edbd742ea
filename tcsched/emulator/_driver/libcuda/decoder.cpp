// The PTX decoder is Python, and this process may not be. So one child process, `decoder.py`, decodes all its kernels.
#include <spawn.h>
#include <sys/socket.h>
#include <unistd.h>

#include <cerrno>
#include <cstdlib>

#include "state.h"

namespace {

// The child ends when this socket closes, which is when this process ends.
int start_decoder() {
  char* python = std::getenv("TCSCHED_MOCK_DRIVER_PYTHON");
  char* program = std::getenv("TCSCHED_MOCK_DRIVER_DECODER");
  require(python && program, kOperatingSystem, "the environment does not say how to start the PTX decoder");
  int ends[2];
  require(socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) == 0, kOperatingSystem, "no socket for the decoder");
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, ends[1], STDIN_FILENO);
  posix_spawn_file_actions_adddup2(&actions, ends[1], STDOUT_FILENO);
  char flag[] = "-c";
  char* arguments[] = {python, flag, program, nullptr};
  pid_t child;
  int failure = posix_spawn(&child, python, &actions, nullptr, arguments, environ);
  posix_spawn_file_actions_destroy(&actions);
  close(ends[1]);
  if (failure) close(ends[0]);
  require(!failure, kOperatingSystem, "the PTX decoder did not start");
  return ends[0];
}

template <class Transfer>
void transfer_all(size_t size, Transfer transfer) {
  for (size_t done = 0; done < size;) {
    ssize_t moved = transfer(done, size - done);
    if (moved < 0 && errno == EINTR) continue;
    require(moved > 0, kOperatingSystem, "the PTX decoder has ended");
    done += moved;
  }
}

// A message is its length in 8 bytes, then its bytes.
void send_message(int socket, const std::string& text) {
  uint64_t size = text.size();
  std::string bytes = std::string(reinterpret_cast<char*>(&size), sizeof size) + text;
  transfer_all(bytes.size(), [&](size_t at, size_t count) { return send(socket, &bytes[at], count, MSG_NOSIGNAL); });
}

std::string receive_message(int socket) {
  auto receive = [socket](void* target, size_t size) {
    transfer_all(size, [&](size_t at, size_t count) { return read(socket, static_cast<char*>(target) + at, count); });
  };
  uint64_t size;
  receive(&size, sizeof size);
  std::string text(size, '\0');
  receive(text.data(), size);
  return text;
}

}  // namespace

std::string decode(const std::string& ptx, const std::string& name) {
  static const int socket = start_decoder();
  send_message(socket, ptx);
  send_message(socket, name);
  std::string outcome = receive_message(socket), payload = receive_message(socket);
  if (outcome != "decoded") throw Error{outcome == "missing" ? kNotFound : kInvalidPtx, payload};
  return payload;
}
