// Preloaded, it resolves a name that ends in .test by the file of that name in $RESOLVER_FOLDER, which holds an address
// and perhaps a port in place of the one that was asked for.

#include <dlfcn.h>
#include <netdb.h>

#include <cstdlib>
#include <fstream>
#include <string>

// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name)
extern "C" int getaddrinfo(const char* name, const char* service, const addrinfo* hints, addrinfo** found) {
  const auto real = reinterpret_cast<decltype(&getaddrinfo)>(::dlsym(RTLD_NEXT, "getaddrinfo"));
  const char* folder = std::getenv("RESOLVER_FOLDER");
  if (name == nullptr || folder == nullptr || !std::string(name).ends_with(".test"))
    return real(name, service, hints, found);
  std::string address;
  std::string port;
  std::ifstream(std::string(folder) + "/" + name) >> address >> port;
  return address.empty() ? EAI_NONAME : real(address.c_str(), port.empty() ? service : port.c_str(), hints, found);
}
