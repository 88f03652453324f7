#pragma once

#include <string>
#include <vector>

#include "ps_client/client.h"

namespace ps_client {

std::string ReadFile(const std::string& path);

// The parts of a list of HOST:PORT with commas between.
std::vector<std::string> SplitAddresses(const std::string& list);

void CheckCredentials(const Options& options);

}  // namespace ps_client
