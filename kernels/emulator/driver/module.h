// A kernel file compiled to a shared library.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <vector>

namespace emulator {

// An H100's limits.
constexpr unsigned DEFAULT_SHARED_BYTES = 48 << 10, MOST_SHARED_BYTES = 227 << 10, MOST_PARAMETER_BYTES = 4096;

struct Module;

struct Function {
  const Module* module;
  std::string name;
  void (*entry)(const void*);
  unsigned parameter_bytes, most_threads;
  unsigned most_dynamic_shared = DEFAULT_SHARED_BYTES;
};

struct Span {
  std::string name;
  uintptr_t offset;
  size_t bytes;
  bool writable;
};

struct Module {
  // Null if `path` is no such library.
  static std::unique_ptr<Module> load(const char* path);
  ~Module();
  Function* function(const std::string& name);
  bool checked() const { return find_anchor; }

  void* library = nullptr;
  uintptr_t base = 0, bytes = 0;
  Span code = {};                   // From `base`. It leaves out the linker's stubs, which have no lines.
  std::vector<Span> segments;       // From `base`.
  std::vector<Span> shared_arrays;  // From the anchor.
  char* (*find_anchor)() = nullptr;
  std::map<std::string, Function> functions;
};

}  // namespace emulator
