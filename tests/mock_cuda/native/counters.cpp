// The counters, which counters.py reads.
#include <cxxabi.h>

#include <cstdlib>

#include "mock.h"

using namespace mock;

namespace {

struct Counters : std::map<std::pair<std::string, std::string>, long> {};

std::string demangled(const std::string &name) {
  if (name.rfind("_Z", 0) != 0) return name;
  char *text = abi::__cxa_demangle(name.c_str(), nullptr, nullptr, nullptr);
  std::string result = text ? text : name;
  free(text);
  return result;
}

}  // namespace

void mock::count(const std::string &kind, const std::string &name, long amount) {
  forever<Counters>()[{kind, name}] += amount;
}

// Return a line of kind, name and count for each counter, and reset them all.
extern "C" const char *mock_take_counts() {
  Lock lock;
  static thread_local std::string text;
  text.clear();
  for (auto &[key, amount] : forever<Counters>())
    text += key.first + "\t" + demangled(key.second) + "\t" + std::to_string(amount) + "\n";
  forever<Counters>().clear();
  return text.c_str();
}
