#include "fleet.h"

#include <grpcpp/generic/generic_stub.h>
#include <grpcpp/grpcpp.h>
#include <grpcpp/impl/codegen/proto_utils.h>

#include <algorithm>
#include <deque>
#include <mutex>
#include <optional>
#include <thread>
#include <utility>

#include "options.h"
#include "ps_core/v1/service.pb.h"
#include "stream.h"

namespace ps_client {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;
using google::protobuf::Message;
namespace rpc = raw_embedding_streaming::v1;

constexpr char kService[] = "/raw_embedding_streaming.v1.TrainingParameterServerService/";
constexpr size_t kStreamedRequestBytes = 128 << 10;

std::chrono::system_clock::time_point ForGrpc(Deadline deadline) {
  using std::chrono::system_clock;
  return std::chrono::time_point_cast<system_clock::duration>(system_clock::now() +
                                                              (deadline - Clock::now()));
}

std::shared_ptr<grpc::ChannelCredentials> Credentials(const Options& options) {
  if (!UsesTls(options)) return grpc::InsecureChannelCredentials();
  const auto pem = [](const std::string& path) { return path.empty() ? "" : ReadFile(path); };
  return grpc::SslCredentials({pem(options.ca), pem(options.key), pem(options.cert)});
}

std::shared_ptr<grpc::Channel> Connect(const std::string& address, const Options& options) {
  CheckTokenIsSafe(options, address);
  grpc::ChannelArguments arguments;
  arguments.SetMaxReceiveMessageSize(65 << 20);
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  arguments.SetInt(GRPC_ARG_ENABLE_RETRIES, 0);
  arguments.SetInt(GRPC_ARG_INITIAL_RECONNECT_BACKOFF_MS, 100);
  arguments.SetInt(GRPC_ARG_MAX_RECONNECT_BACKOFF_MS, 1000);
  // Despite its name, how long an attempt to connect may take.
  arguments.SetInt(GRPC_ARG_MIN_RECONNECT_BACKOFF_MS, 5000);
  arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
  arguments.SetInt(GRPC_ARG_KEEPALIVE_TIME_MS, 5000);
  // While all streams are idle, gRPC may look for the answer to a ping only every 5 s.
  arguments.SetInt(GRPC_ARG_KEEPALIVE_TIMEOUT_MS, 7000);
  arguments.SetInt(GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0);
  if (!options.server_name.empty()) arguments.SetSslTargetNameOverride(options.server_name);
  auto channel = grpc::CreateCustomChannel(address, Credentials(options), arguments);
  channel->GetState(/*try_to_connect=*/true);  // so that the first read need not
  return channel;
}

bool IsAway(const Error& error) {
  return error.code() == grpc::UNAVAILABLE || error.code() == grpc::DEADLINE_EXCEEDED;
}

// Calls `attempt` until the server is there or the time is up.
template <class Attempt>
auto Retrying(Deadline deadline, Attempt attempt) {
  std::optional<Error> cause;
  for (auto pause = 20ms;; pause = std::min(2 * pause, 500ms)) {
    try {
      return attempt();
    } catch (const Error& error) {
      if (!IsAway(error)) throw;
      // That the last attempt ran out of time says less than why an earlier one failed.
      if (!cause || error.code() == grpc::UNAVAILABLE) cause = error;
      if (Clock::now() + pause >= deadline) throw *cause;
    }
    std::this_thread::sleep_for(pause);
  }
}

}  // namespace

// The token of a client, which follows its file. Thread-safe.
class Token {
 public:
  explicit Token(const Options& options) : options_(options), text_(ReadToken(options)) {}

  bool in_file() const { return options_.token.empty() && !options_.token_file.empty(); }

  std::string Current() {
    const std::lock_guard lock(mutex_);
    if (in_file() && Clock::now() - read_at_ >= 1s) {
      read_at_ = Clock::now();
      try {
        if (std::string text = ReadToken(options_); !text.empty()) text_ = std::move(text);
      } catch (const Error&) {
        // The file may be missing or empty in a rotation, and the last token stays meanwhile.
      }
    }
    return text_;
  }

 private:
  const Options& options_;
  std::mutex mutex_;  // guards the rest
  std::string text_;
  Clock::time_point read_at_ = Clock::now();
};

// One server, by its address. Thread-safe.
class Endpoint {
 public:
  // `shard` is "INDEX/COUNT", which any other shard refuses, or empty.
  Endpoint(std::string name, std::string address, std::string shard, const Options& options,
           Token& token)
      : name_(std::move(name)),
        address_(std::move(address)),
        shard_(std::move(shard)),
        options_(options),
        token_(token),
        channel_(Connect(address_, options)) {}

  // A failed channel is replaced, because gRPC would look its name up again only after half a
  // minute or more, and the server may have moved.
  std::shared_ptr<grpc::Channel> Channel() {
    const std::lock_guard lock(mutex_);
    if (channel_->GetState(false) == GRPC_CHANNEL_TRANSIENT_FAILURE &&
        Clock::now() - opened_at_ >= 1s) {
      opened_at_ = Clock::now();
      try {
        channel_ = Connect(address_, options_);
      } catch (const Error&) {
        // Certificates are read afresh, and may be in rotation. The old channel keeps trying.
      }
    }
    return channel_;
  }

  void Prepare(grpc::ClientContext& context, Deadline deadline) const {
    context.set_deadline(ForGrpc(deadline));
    AddMetadata(context, token_.Current());
  }

  // An open stream for one lookup, or null if there is no room for another.
  StreamPool::Lease TakeStream() {
    const std::string token = token_.Current();
    bool is_new = false;
    StreamPool::Lease stream = streams_.Take(Channel(), token, &is_new);
    if (stream && is_new) {
      AddMetadata(stream->context(), token);
      stream->Open(kService + std::string("LookupStream"));
    }
    return stream;
  }

  Error Late() const {
    return {grpc::DEADLINE_EXCEEDED,
            name_ + " did not answer in time; check it, or raise the timeout"};
  }

  Error Translate(const grpc::Status& status, const grpc::ClientContext& context) const {
    const grpc::StatusCode code = status.error_code();
    if (context.GetServerTrailingMetadata().count("ps-error") == 0) {  // so it is the transport's
      switch (code) {
        case grpc::DEADLINE_EXCEEDED:
          return Late();
        case grpc::UNIMPLEMENTED:  // these three are what gRPC makes of HTTP's 404, 403 and 401
        case grpc::PERMISSION_DENIED:
        case grpc::UNAUTHENTICATED:
          return {grpc::UNAVAILABLE, "cannot reach " + name_ + " (" + status.error_message() +
                                         "); if that lasts, check the routes and rules of any "
                                         "proxy between, and upgrade shards before clients"};
        case grpc::UNAVAILABLE:
        case grpc::CANCELLED:
        case grpc::INTERNAL:
        case grpc::UNKNOWN:
          return {grpc::UNAVAILABLE,
                  "cannot reach " + name_ + " (" + status.error_message() +
                      "); check that it runs there, and that both ends agree on TLS"};
        default:
          break;
      }
    }
    // The fleet was found with a token from this file, so one side of a rotation is ahead.
    if (code == grpc::UNAUTHENTICATED && token_.in_file() && !shard_.empty()) {
      return {grpc::UNAVAILABLE, name_ + " no longer accepts the token in " + options_.token_file +
                                     "; update that file or the server's tokens"};
    }
    return {code, name_ + ": " + status.error_message()};
  }

 private:
  void AddMetadata(grpc::ClientContext& context, const std::string& token) const {
    if (!shard_.empty()) context.AddMetadata("ps-shard", shard_);
    if (!token.empty()) context.AddMetadata("authorization", "Bearer " + token);
  }

  const std::string name_, address_, shard_;
  const Options& options_;
  Token& token_;
  StreamPool streams_;
  std::mutex mutex_;  // guards the rest
  std::shared_ptr<grpc::Channel> channel_;
  Clock::time_point opened_at_ = Clock::now();
};

namespace {

using Endpoints = std::vector<std::unique_ptr<Endpoint>>;

// One attempt at a call. A small lookup goes over a stream, which it has to itself, so that its
// refusal or timeout ends no other. If the stream breaks, a unary call takes over.
class Flight {
 public:
  Flight(Endpoint& endpoint, const std::string& method, const Fleet::Call& call, Deadline deadline)
      : endpoint_(endpoint), method_(method), call_(call), deadline_(deadline) {
    if (method == "Lookup" && call.request->ByteSizeLong() <= kStreamedRequestBytes) {
      stream_ = endpoint.TakeStream();
    }
    if (stream_) {
      stream_->Send(*call.request, call.response);
    } else {
      unary_.emplace(*this);
    }
  }

  // Waits for the answer. Returns why there is none, if so.
  std::optional<Error> Finish() {
    if (const StreamPool::Lease stream = std::move(stream_)) {
      const Stream::Outcome outcome = stream->Wait(ForGrpc(deadline_));
      if (outcome == Stream::Outcome::kAnswered) return std::nullopt;
      if (outcome == Stream::Outcome::kLate) return endpoint_.Late();
      if (!stream->status().ok()) {
        Error error = endpoint_.Translate(stream->status(), stream->context());
        if (!IsAway(error) && error.code() != grpc::RESOURCE_EXHAUSTED) return error;
      }
      unary_.emplace(*this);
    }
    unary_->Wait();
    if (unary_->status.ok()) return std::nullopt;
    return endpoint_.Translate(unary_->status, unary_->context);
  }

 private:
  struct Unary {
    explicit Unary(const Flight& flight) {
      flight.endpoint_.Prepare(context, flight.deadline_);
      reader =
          grpc::TemplatedGenericStub<Message, Message>(flight.endpoint_.Channel())
              .PrepareUnaryCall(&context, kService + flight.method_, *flight.call_.request, &queue);
      reader->StartCall();
      reader->Finish(flight.call_.response, &status, this);
    }

    ~Unary() {
      if (!ended) context.TryCancel();
      Wait();
    }

    void Wait() {
      void* tag;
      bool ok;
      if (!std::exchange(ended, true)) queue.Next(&tag, &ok);
    }

    grpc::CompletionQueue queue;  // polled by the caller, so that no answer waits for a thread
    grpc::ClientContext context;
    std::unique_ptr<grpc::ClientAsyncResponseReader<Message>> reader;
    grpc::Status status;
    bool ended = false;
  };

  Endpoint& endpoint_;
  const std::string& method_;
  const Fleet::Call call_;
  const Deadline deadline_;
  StreamPool::Lease stream_{nullptr, {nullptr}};
  std::optional<Unary> unary_;
};

// Makes each call once. Those that fail stay in `calls`, and the error of one of them is thrown.
void Attempt(const Endpoints& endpoints, const std::string& method, std::vector<Fleet::Call>& calls,
             Deadline deadline) {
  std::deque<Flight> flights;
  for (const Fleet::Call& call : calls) {
    flights.emplace_back(*endpoints[call.shard], method, call, deadline);
  }
  std::vector<Fleet::Call> failed;
  std::optional<Error> error;
  for (size_t i = 0; i < calls.size(); ++i) {
    std::optional<Error> next = flights[i].Finish();
    if (!next) continue;
    failed.push_back(calls[i]);
    if (!error || (IsAway(*error) && !IsAway(*next))) error = std::move(next);
  }
  calls = std::move(failed);
  if (error) throw *error;
}

// The answer of the first of the addresses that can be reached.
rpc::DescribeFleetResponse Describe(const Options& options, Token& token) {
  const std::vector<std::string> addresses = SplitAddresses(options.address);
  Endpoints seeds;
  for (const std::string& address : addresses) {
    seeds.push_back(
        std::make_unique<Endpoint>("ps-server at " + address, address, "", options, token));
  }
  const Deadline deadline = After(options.timeout);
  return Retrying(deadline, [&] {
    const rpc::DescribeFleetRequest request;
    rpc::DescribeFleetResponse response;
    for (size_t seed = 0;; ++seed) {
      std::vector<Fleet::Call> calls = {{seed, &request, &response}};
      const auto share = (deadline - Clock::now()) / static_cast<int>(seeds.size() - seed);
      try {
        Attempt(seeds, "DescribeFleet", calls, Clock::now() + share);
      } catch (const Error& error) {
        if (!IsAway(error) || seed + 1 == seeds.size()) throw;
        continue;
      }
      for (rpc::Shard& shard : *response.mutable_shards()) {
        if (shard.address().empty()) shard.set_address(addresses[seed]);
      }
      return response;
    }
  });
}

}  // namespace

Deadline After(std::chrono::milliseconds timeout) {
  // Any longer, as milliseconds::max() is, and the clock could overflow.
  return Clock::now() + std::clamp<std::chrono::milliseconds>(timeout, 0ms, 24h * 365);
}

Fleet::Fleet(const Options& options)
    : options_(options), token_(std::make_unique<Token>(options_)) {
  CheckCredentials(options_);
  const rpc::DescribeFleetResponse described = Describe(options_, *token_);
  uint64_t buckets = 0;
  for (const rpc::Shard& shard : described.shards()) buckets += shard.buckets();
  if (buckets != 1 << kBucketBits) {
    throw Error(grpc::INTERNAL, "what answers at " + options_.address + " is not a ps-server");
  }
  const std::string count = std::to_string(described.shards_size());
  for (const rpc::Shard& shard : described.shards()) {
    const std::string index = std::to_string(size());
    const std::string name = count == "1" ? "ps-server" : "shard " + index;
    shard_by_bucket_.insert(shard_by_bucket_.end(), shard.buckets(), static_cast<uint16_t>(size()));
    shards_.push_back(std::make_unique<Endpoint>(name + " at " + shard.address(), shard.address(),
                                                 index + "/" + count, options_, *token_));
  }
}

Fleet::~Fleet() = default;

void Fleet::CallAll(const std::string& method, std::vector<Call> calls, Deadline deadline) const {
  Retrying(deadline, [&] { Attempt(shards_, method, calls, deadline); });
}

}  // namespace ps_client
