// Reads from a ps-server or a fleet of them. See docs/cpp.md.
#pragma once

#include <grpcpp/support/status_code_enum.h>

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <stdexcept>
#include <string>
#include <vector>

namespace ps_client {

// What every failed call throws. Its message names the cause, and the shard if it was one.
class Error : public std::runtime_error {
 public:
  Error(grpc::StatusCode code, const std::string& message)
      : std::runtime_error(message), code_(code) {}

  grpc::StatusCode code() const { return code_; }

  // Whether the same call may succeed later.
  bool transient() const {
    return code_ == grpc::UNAVAILABLE || code_ == grpc::DEADLINE_EXCEEDED ||
           code_ == grpc::ABORTED || code_ == grpc::RESOURCE_EXHAUSTED;
  }

 private:
  grpc::StatusCode code_;
};

struct Options {
  // From PS_ADDRESS, PS_MODEL, PS_TOKEN and the other variables that the Python client reads.
  static Options FromEnv();

  // HOST:PORT of any shard, or of several with commas between.
  std::string address = "127.0.0.1:50051";
  std::string model = "default";
  // For finding the fleet, and for each read that names no other.
  std::chrono::milliseconds timeout = std::chrono::seconds(30);

  std::string token;
  // Holds the token, if `token` is empty. It is read again at most once a second, and the PEM files
  // for each new connection, so all may be replaced while the client runs.
  std::string token_file;
  // TLS is on if this is set or any PEM file is named. Without `ca`, it trusts public roots.
  bool tls = false;
  std::string ca, cert, key;
  // The name to expect in the servers' certificates, if it is not the host in their addresses.
  std::string server_name;
  // Send the token without TLS even to an address that is not loopback.
  bool insecure = false;
};

// These two are numbered as in data.proto.
enum class Encoding { kExact, kFloat16, kInt8, kInt4 };
enum class DataType {
  kFloat32 = 1,
  kFloat16,
  kBFloat16,
  kFloat64,
  kInt8,
  kInt16,
  kInt32,
  kInt64,
  kUInt8,
  kBool,
};

struct ReadOptions {
  // How the rows of embedding tables travel. Other tables are always exact.
  Encoding encoding = Encoding::kExact;
  // Set at most one of these two. With both empty, the live rows are read.
  std::string snapshot, label;
  // For the whole read, with its retries.
  std::optional<std::chrono::milliseconds> timeout;
};

struct Ids {
  // A table's name, or a dotted suffix that only it has.
  std::string table;
  std::vector<int64_t> ids;
};

struct Bags {
  std::string table;
  std::vector<int64_t> ids;
  // How many consecutive ids each bag has, as in a KeyedJaggedTensor.
  std::vector<uint32_t> lengths;
  // One for each id, or none. Only for a sum.
  std::vector<float> weights = {};
};

enum class Pooling { kSum, kMean };

// The rows of one table, in the order asked. A missing row is zeros.
struct Rows {
  // `dim` values for each id, whatever the type and the encoding.
  std::vector<float> Decoded() const;

  // The table's own type and width.
  DataType dtype = DataType::kFloat32;
  size_t dim = 0;
  Encoding encoding = Encoding::kExact;
  // `row_bytes` for each id. Int8 and int4 rows are in FBGEMM's fused form.
  std::vector<std::byte> data;
  size_t row_bytes = 0;
  // For each id: the step of its row, or -1 if that is missing.
  std::vector<int64_t> steps;
  // For each id, if the table has raw ids: INT64_MAX where there is none.
  std::vector<int64_t> raw_ids;
  // Ascending positions in `ids`. A row too large for the encoding is wrong, but finite.
  std::vector<size_t> missing, overflowed;
};

struct Pooled {
  size_t dim = 0;
  // `dim` values for each bag. An empty bag gives zeros.
  std::vector<float> values;
  // Ascending positions in `ids`. A missing row counts as zeros.
  std::vector<size_t> missing;
};

template <class Table>
struct Answer {
  // One for each table of the request, in the same order.
  std::vector<Table> tables;
  // The name of the snapshot that was read. Empty if the live rows were read.
  std::string snapshot;
};

class Fleet;

// Thread-safe. Copies share their connections. A read is one request to each shard that it needs,
// over streams that stay open between reads.
class Client {
 public:
  // Finds the fleet, or throws.
  explicit Client(const Options& options = Options::FromEnv());

  Answer<Rows> GetMany(const std::vector<Ids>& wanted, const ReadOptions& options = {}) const;

  Answer<Pooled> Pool(const std::vector<Bags>& wanted, Pooling mode = Pooling::kSum,
                      const ReadOptions& options = {}) const;

 private:
  std::shared_ptr<const Fleet> fleet_;
};

}  // namespace ps_client
