#pragma once

#include <string>
#include <vector>

#include "ps_client/client.h"

namespace ps_client {

std::string ReadFile(const std::string& path);

// The parts of a list of HOST:PORT with commas between.
std::vector<std::string> SplitAddresses(const std::string& list);

void CheckCredentials(const Options& options);

bool UsesTls(const Options& options);

// `token`, or else what `token_file` holds now. It is empty if there is neither.
std::string ReadToken(const Options& options);

// Throws if the token would reach `address` over a network in the clear, unless that is allowed.
void CheckTokenIsSafe(const Options& options, const std::string& address);

}  // namespace ps_client
