#pragma once

// A manylinux wheel may link only to libraries that every host has, and the verbs libraries cannot be bundled, since
// they load the host's drivers. So the wheel's verbs module defines their functions itself, and each finds the host's
// at its first call. An old rdma-core then fails only the calls that it lacks.

#include <dlfcn.h>

#include <string>

#include <infiniband/verbs.h>
#include <rdma/rdma_cma.h>

#include "base/errors.hpp"

namespace paceline::verbs {
namespace {

// librdmacm brings libibverbs. Their names are global, so that the module's own look-ups of optional ones find them.
const std::string load_failure = ::dlopen("librdmacm.so.1", RTLD_NOW | RTLD_GLOBAL) != nullptr ? "" : ::dlerror();

void* find_function(const char* name, const char* version) {
  if (!load_failure.empty()) throw input_error("{}; RDMA needs the packages libibverbs1 and librdmacm1", load_failure);
  void* function = ::dlvsym(RTLD_DEFAULT, name, version);
  if (function == nullptr) throw input_error("this host's rdma-core has no {} of {}; upgrade it", name, version);
  return function;
}

template <class Symbol, class Result, class... Arguments>
Result call_host(Arguments... arguments) {
  static auto* const function =
      reinterpret_cast<Result (*)(Arguments...)>(find_function(Symbol::name, Symbol::version));
  return function(arguments...);
}

}  // namespace
}  // namespace paceline::verbs

// A template cannot have a C name, but an indirect function can stand for one, with the types that the header declares.
#define PACELINE_IMPORT(function, symbol_version)                                                                \
  struct Symbol_##function {                                                                                     \
    static constexpr const char* name = #function;                                                               \
    static constexpr const char* version = symbol_version;                                                       \
  };                                                                                                             \
  extern "C" decltype(&function) resolve_##function() { return &paceline::verbs::call_host<Symbol_##function>; } \
  extern "C" decltype(function) function __attribute__((ifunc("resolve_" #function)));
