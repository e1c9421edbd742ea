#include "fault.h"

#include <cstdarg>
#include <cstdio>

namespace tcemu {
namespace {

std::string format_list(const char* pattern, va_list values) {
  char text[2048];
  std::vsnprintf(text, sizeof text, pattern, values);
  return text;
}

}  // namespace

std::string format(const char* pattern, ...) {
  va_list values;
  va_start(values, pattern);
  std::string text = format_list(pattern, values);
  va_end(values);
  return text;
}

void fail(const char* kind, u32 lane, const char* pattern, ...) {
  va_list values;
  va_start(values, pattern);
  Fault fault{kind, lane % kLanes, format_list(pattern, values)};
  va_end(values);
  throw fault;
}

}  // namespace tcemu
