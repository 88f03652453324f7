// Options from the environment, and their checks.
#include "options.h"

#include <arpa/inet.h>
#include <strings.h>

#include <algorithm>
#include <cctype>
#include <cerrno>
#include <cstdlib>
#include <fstream>
#include <sstream>
#include <system_error>

namespace ps_client {
namespace {

// A token travels as metadata, which gRPC begins to reject at 8 KiB in all.
constexpr size_t kTokenLength = 4096;

std::string Trimmed(const std::string& text) {
  const char* space = " \t\r\n\xEF\xBB\xBF";  // with the mark that some editors put first
  const size_t first = text.find_first_not_of(space);
  if (first == std::string::npos) return "";
  return text.substr(first, text.find_last_not_of(space) + 1 - first);
}

bool IsPrintable(const std::string& text) {
  return std::all_of(text.begin(), text.end(), [](char c) { return c >= ' ' && c <= '~'; });
}

bool IsAddress(const std::string& text) {
  const size_t colon = text.rfind(':');
  if (colon == 0 || colon == std::string::npos) return false;
  const std::string port = text.substr(colon + 1);
  return IsPrintable(text) && text.find('/') == std::string::npos && !port.empty() &&
         port.size() < 6 && port.find_first_not_of("0123456789") == std::string::npos &&
         std::stoi(port) > 0 && std::stoi(port) < 65536;
}

// Judges HOST:PORT by its spelling alone, since what a name resolves to may change.
bool IsLoopback(const std::string& address) {
  std::string host = address.substr(0, address.rfind(':'));
  if (host.size() > 2 && host.front() == '[') host = host.substr(1, host.size() - 2);
  in_addr v4;
  in6_addr v6;
  if (inet_pton(AF_INET, host.c_str(), &v4) == 1) return ntohl(v4.s_addr) >> 24 == 127;
  if (inet_pton(AF_INET6, host.c_str(), &v6) == 1) return IN6_IS_ADDR_LOOPBACK(&v6);
  return strcasecmp(host.c_str(), "localhost") == 0;
}

std::string Env(const char* name, const std::string& otherwise = "") {
  const char* value = std::getenv(name);
  return value && *value ? value : otherwise;
}

bool EnvFlag(const char* name) {
  std::string value = Trimmed(Env(name));
  for (char& c : value) c = static_cast<char>(std::tolower(static_cast<unsigned char>(c)));
  for (const char* on : {"1", "true", "yes", "on"}) {
    if (value == on) return true;
  }
  for (const char* off : {"", "0", "false", "no", "off"}) {
    if (value == off) return false;
  }
  throw Error(grpc::INVALID_ARGUMENT, std::string(name) + " must be 1 or 0, not '" + value + "'");
}

}  // namespace

Options Options::FromEnv() {
  Options options;
  options.address = Env("PS_ADDRESS", "127.0.0.1:" + Env("LOCAL_RES_PORT", "50051"));
  options.model = Env("PS_MODEL", options.model);
  options.token = Trimmed(Env("PS_TOKEN"));
  options.token_file = Env("PS_TOKEN_FILE");
  options.insecure = EnvFlag("PS_INSECURE");
  options.tls = EnvFlag("PS_TLS");
  options.ca = Env("PS_TLS_CA");
  options.cert = Env("PS_TLS_CERT");
  options.key = Env("PS_TLS_KEY");
  options.server_name = Env("PS_TLS_SERVER_NAME");
  return options;
}

std::string ReadFile(const std::string& path) {
  errno = 0;
  std::ifstream file(path, std::ios::binary);
  std::ostringstream contents;
  if (contents << file.rdbuf()) return contents.str();
  const std::string cause = errno ? std::generic_category().message(errno) : "it is empty";
  throw Error(grpc::INVALID_ARGUMENT, "cannot read '" + path + "': " + cause);
}

std::vector<std::string> SplitAddresses(const std::string& list) {
  std::vector<std::string> addresses;
  std::istringstream parts(list + ",");
  for (std::string part; std::getline(parts, part, ',');) {
    if (!IsAddress(addresses.emplace_back(Trimmed(part)))) {
      throw Error(grpc::INVALID_ARGUMENT,
                  "the address '" + part + "' is not HOST:PORT, like 127.0.0.1:50051");
    }
  }
  return addresses;
}

void CheckCredentials(const Options& options) {
  if (options.cert.empty() != options.key.empty()) {
    throw Error(grpc::INVALID_ARGUMENT,
                "mutual TLS needs both cert and key (PS_TLS_CERT, PS_TLS_KEY)");
  }
}

bool UsesTls(const Options& options) {
  return options.tls || !options.ca.empty() || !options.cert.empty();
}

std::string ReadToken(const Options& options) {
  const bool in_file = options.token.empty() && !options.token_file.empty();
  const std::string token = in_file ? Trimmed(ReadFile(options.token_file)) : options.token;
  // gRPC would end the process over metadata that is not printable.
  if (!IsPrintable(token) || token.size() > kTokenLength) {
    throw Error(grpc::INVALID_ARGUMENT, "a token is one line of at most " +
                                            std::to_string(kTokenLength) +
                                            " printable ASCII characters; check PS_TOKEN(_FILE)");
  }
  return token;
}

void CheckTokenIsSafe(const Options& options, const std::string& address) {
  if (options.token.empty() && options.token_file.empty()) return;
  if (UsesTls(options) || options.insecure || IsLoopback(address)) return;
  throw Error(grpc::INVALID_ARGUMENT,
              "the token is not sent to " + address +
                  " without TLS; set PS_TLS_CA or PS_TLS=1, or PS_INSECURE=1 if something else, "
                  "such as a service mesh, encrypts the traffic");
}

}  // namespace ps_client
