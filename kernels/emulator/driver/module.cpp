#include "module.h"

#include <cxxabi.h>
#include <dlfcn.h>
#include <link.h>

#include <algorithm>
#include <fstream>
#include <sstream>

namespace emulator {
namespace {

std::string variable_name(const char* symbol) {
  char* demangled = symbol[0] == '_' ? abi::__cxa_demangle(symbol, nullptr, nullptr, nullptr) : nullptr;
  const std::string name = demangled ? demangled : symbol;
  free(demangled);
  return name.substr(name.rfind(':') + 1);
}

// Only the file has the sizes of thread-local variables. The dynamic loader has already accepted it.
void read_layout(const char* path, Module& module) {
  std::stringstream contents;
  contents << std::ifstream(path, std::ios::binary).rdbuf();
  const std::string file = contents.str();
  if (file.size() < sizeof(Elf64_Ehdr)) return;
  const auto* header = reinterpret_cast<const Elf64_Ehdr*>(file.data());
  if (header->e_shoff + header->e_shnum * sizeof(Elf64_Shdr) > file.size()) return;

  const auto* segments = reinterpret_cast<const Elf64_Phdr*>(&file[header->e_phoff]);
  for (const auto* segment = segments; segment < segments + header->e_phnum; ++segment) {
    if (segment->p_type != PT_LOAD) continue;
    module.segments.push_back({"a global variable", segment->p_vaddr, segment->p_memsz, bool(segment->p_flags & PF_W)});
    module.bytes = std::max(module.bytes, segment->p_vaddr + segment->p_memsz);
  }

  uintptr_t anchor = 0;
  const auto* sections = reinterpret_cast<const Elf64_Shdr*>(&file[header->e_shoff]);
  for (const auto* table = sections; table < sections + header->e_shnum; ++table) {
    const std::string section = &file[sections[header->e_shstrndx].sh_offset + table->sh_name];
    if (section == ".text") module.code = {section, table->sh_addr, table->sh_size, false};
    if (table->sh_type != SHT_SYMTAB) continue;
    const auto* symbols = reinterpret_cast<const Elf64_Sym*>(&file[table->sh_offset]);
    for (const auto* symbol = symbols; symbol < symbols + table->sh_size / sizeof *symbols; ++symbol) {
      if (ELF64_ST_TYPE(symbol->st_info) != STT_TLS || symbol->st_size == 0) continue;
      const std::string name = variable_name(&file[sections[table->sh_link].sh_offset + symbol->st_name]);
      if (name == "lltm_anchor") {
        anchor = symbol->st_value;
      } else {
        module.shared_arrays.push_back({"shared array `" + name + "`", symbol->st_value, symbol->st_size, true});
      }
    }
  }
  for (Span& array : module.shared_arrays) array.offset -= anchor;
}

}  // namespace

std::unique_ptr<Module> Module::load(const char* path) {
  auto module = std::make_unique<Module>();
  module->library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
  link_map* map = nullptr;
  if (!module->library || dlinfo(module->library, RTLD_DI_LINKMAP, &map) != 0) return nullptr;
  module->base = map->l_addr;
  module->find_anchor = reinterpret_cast<char* (*)()>(dlsym(module->library, "lltm_find_anchor"));
  read_layout(path, *module);
  return module->segments.empty() ? nullptr : std::move(module);
}

Module::~Module() {
  if (library) dlclose(library);
}

Function* Module::function(const std::string& name) {
  const auto entry = reinterpret_cast<void (*)(const void*)>(dlsym(library, name.c_str()));
  const auto* limits = static_cast<const unsigned*>(dlsym(library, (name + "_limits").c_str()));
  if (!entry || !limits) return nullptr;
  return &functions.try_emplace(name, Function{this, name, entry, limits[0], limits[1]}).first->second;
}

}  // namespace emulator
