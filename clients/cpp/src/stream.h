// LookupStream calls, which stay open from one read to the next.
#pragma once

#include <google/protobuf/message.h>
#include <grpcpp/generic/generic_stub.h>
#include <grpcpp/grpcpp.h>

#include <chrono>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

namespace ps_client {

// One call, which carries one lookup at a time. The thread that waits for an answer polls for it,
// so no other thread is involved.
class Stream {
 public:
  using Message = google::protobuf::Message;
  enum class Outcome { kAnswered, kEnded, kLate };

  Stream(std::shared_ptr<grpc::Channel> channel, std::string token);
  ~Stream();

  // Takes the call's metadata before `Open`, and has its trailers after `kEnded`.
  grpc::ClientContext& context() { return context_; }
  // After `kEnded`.
  const grpc::Status& status() const { return status_; }

  void Open(const std::string& path);
  // `response` must outlive the stream, unless `Wait` says `kAnswered`.
  void Send(const Message& request, Message* response);
  // After anything but `kAnswered`, the stream is of no more use.
  Outcome Wait(std::chrono::system_clock::time_point deadline);

 private:
  friend class StreamPool;

  void Finish();

  const std::shared_ptr<grpc::Channel> channel_;
  const std::string token_;
  grpc::CompletionQueue queue_;
  grpc::ClientContext context_;
  std::unique_ptr<grpc::ClientAsyncReaderWriter<Message, Message>> call_;
  grpc::Status status_;
  int pending_ = 0;
  bool finished_ = false, has_answered_ = false;
  std::chrono::steady_clock::time_point idle_since_;
};

// The streams to one shard. Thread-safe.
class StreamPool {
 public:
  // A stream goes back to its pool, if it can be used again, when its lease ends.
  struct GiveBack {
    StreamPool* pool;
    void operator()(Stream* stream) const;
  };
  using Lease = std::unique_ptr<Stream, GiveBack>;

  // An idle stream of this channel and token, or else a new one that is yet to be opened, as
  // `is_new` tells. Null if there is no room for another.
  Lease Take(const std::shared_ptr<grpc::Channel>& channel, const std::string& token, bool* is_new);

 private:
  std::mutex mutex_;  // guards the rest
  // The longest idle comes first.
  std::vector<std::unique_ptr<Stream>> idle_;
  size_t leased_ = 0;
  std::chrono::steady_clock::time_point paused_until_;
};

}  // namespace ps_client
