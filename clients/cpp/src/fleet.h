// Reaching a fleet: which shard holds an id, channels, retries, and gRPC's errors turned into ours.
#pragma once

#include <google/protobuf/message.h>

#include <chrono>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "ps_client/client.h"

namespace ps_client {

using Deadline = std::chrono::steady_clock::time_point;

Deadline After(std::chrono::milliseconds timeout);

class Endpoint;
class Token;

// The shards that one answer to DescribeFleet named. Thread-safe.
class Fleet {
 public:
  struct Call {
    size_t shard;
    const google::protobuf::Message* request;
    google::protobuf::Message* response;
  };

  explicit Fleet(const Options& options);
  ~Fleet();

  const Options& options() const { return options_; }
  size_t size() const { return shards_.size(); }

  size_t ShardOf(int64_t id) const {
    auto word = static_cast<uint64_t>(id);  // SplitMix64's finalizer
    word = (word ^ (word >> 30)) * 0xBF58476D1CE4E5B9;
    word = (word ^ (word >> 27)) * 0x94D049BB133111EB;
    return shard_by_bucket_[(word ^ (word >> 31)) >> (64 - kBucketBits)];
  }

  // Makes the calls side by side, and again those whose shard is away, until the deadline.
  void CallAll(const std::string& method, std::vector<Call> calls, Deadline deadline) const;

 private:
  static constexpr int kBucketBits = 14;

  const Options options_;
  const std::unique_ptr<Token> token_;
  std::vector<std::unique_ptr<Endpoint>> shards_;
  std::vector<uint16_t> shard_by_bucket_;
};

}  // namespace ps_client
