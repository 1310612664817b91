// Reads the marks that hip/hip_runtime.h has made the compiler leave.
#include "image.h"

#include <cxxabi.h>
#include <dlfcn.h>
#include <elf.h>
#include <stdlib.h>
#include <string.h>

#include <fstream>
#include <set>
#include <sstream>
#include <stdexcept>

#include "lanes.h"

// Where the padding starts that precedes each kernel with bounds: a byte for each thread.
extern const char* const __start___patchable_function_entries[];
extern const char* const __stop___patchable_function_entries[];

namespace emulator {
namespace {

std::string demangled(const char* symbol) {
  char* text = abi::__cxa_demangle(symbol, nullptr, nullptr, nullptr);
  const std::string name = text ? text : symbol;
  free(text);
  return name;
}

template <class Visit>
void each_symbol(const char* path, Visit visit) {
  std::ostringstream contents;
  contents << std::ifstream(path, std::ios::binary).rdbuf();
  const std::string file = contents.str();
  if (file.empty()) throw std::runtime_error(std::string("cannot read ") + path);
  const auto* header = reinterpret_cast<const Elf64_Ehdr*>(file.data());
  const auto* sections = reinterpret_cast<const Elf64_Shdr*>(&file[header->e_shoff]);
  for (const Elf64_Shdr* table = sections; table < sections + header->e_shnum; ++table) {
    if (table->sh_type != SHT_SYMTAB) continue;
    const auto* symbols = reinterpret_cast<const Elf64_Sym*>(&file[table->sh_offset]);
    const char* names = &file[sections[table->sh_link].sh_offset];
    for (size_t i = 0; i < table->sh_size / sizeof(Elf64_Sym); ++i) {
      visit(symbols[i], names + symbols[i].st_name);
    }
  }
}

Image read_image() {
  Dl_info library;
  dladdr(reinterpret_cast<void*>(read_image), &library);
  Image image;
  std::set<const char*> functions;
  ptrdiff_t dynamic = 0;
  each_symbol(library.dli_fname, [&](const Elf64_Sym& symbol, const char* name) {
    const int type = ELF64_ST_TYPE(symbol.st_info);
    const char* address = static_cast<const char*>(library.dli_fbase) + symbol.st_value;
    if (type == STT_FUNC) functions.insert(address);
    // _ZZ starts a lambda within a function, and a dot a part that the compiler has split off.
    if (type == STT_FUNC && strstr(name, "B6kernel") && name[2] != 'Z' && !strchr(name, '.')) {
      image.kernels[address] = {demangled(name), kMostThreads};
    } else if (type == STT_TLS && !strcmp(name, "_ZN4apex6memoryB6sharedE")) {
      dynamic = symbol.st_value;
    } else if (type == STT_TLS && strstr(name, "B6shared")) {
      image.variables.push_back({ptrdiff_t(symbol.st_value), symbol.st_size});
    }
  });
  for (Variable& variable : image.variables) variable.offset -= dynamic;
  for (auto padding = __start___patchable_function_entries;
       padding != __stop___patchable_function_entries; ++padding) {
    const char* kernel = *functions.upper_bound(*padding);
    image.kernels.at(kernel).most_threads = kernel - *padding;
  }
  return image;
}

}  // namespace

const Image& image() {
  static const Image image = read_image();
  return image;
}

}  // namespace emulator
