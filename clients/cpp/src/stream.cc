#include "stream.h"

#include <grpcpp/impl/codegen/proto_utils.h>

#include <algorithm>
#include <iterator>
#include <utility>

namespace ps_client {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

constexpr size_t kStreams = 64;
// A shard may end a stream that has been idle for 10 s.
constexpr auto kIdle = 8s;
// After a shard has failed to take a new stream, no other is opened to it for so long.
constexpr auto kPause = 5s;

}  // namespace

Stream::Stream(std::shared_ptr<grpc::Channel> channel, std::string token)
    : channel_(std::move(channel)), token_(std::move(token)) {}

Stream::~Stream() {
  if (call_ && !finished_) {
    context_.TryCancel();
    Finish();
  }
  queue_.Shutdown();
  void* tag;
  for (bool ok; queue_.Next(&tag, &ok);) {
  }
}

void Stream::Open(const std::string& path) {
  // The metadata leaves with the first request, and `StartCall` has no event of its own.
  context_.set_initial_metadata_corked(true);
  call_ =
      grpc::TemplatedGenericStub<Message, Message>(channel_).PrepareCall(&context_, path, &queue_);
  call_->StartCall(nullptr);
}

void Stream::Send(const Message& request, Message* response) {
  pending_ = 2;
  call_->Write(request, this);
  call_->Read(response, this);
}

Stream::Outcome Stream::Wait(std::chrono::system_clock::time_point deadline) {
  void* tag;
  for (bool ok = true; pending_ > 0;) {
    if (queue_.AsyncNext(&tag, &ok, deadline) != grpc::CompletionQueue::GOT_EVENT) {
      return Outcome::kLate;
    }
    --pending_;
    if (!ok) {
      Finish();
      return Outcome::kEnded;
    }
  }
  has_answered_ = true;
  return Outcome::kAnswered;
}

// The call has ended or has been cancelled, so this does not wait for the shard.
void Stream::Finish() {
  void* tag;
  bool ok;
  for (; pending_ > 0; --pending_) queue_.Next(&tag, &ok);
  call_->Finish(&status_, this);
  queue_.Next(&tag, &ok);
  finished_ = true;
}

StreamPool::Lease StreamPool::Take(const std::shared_ptr<grpc::Channel>& channel,
                                   const std::string& token, bool* is_new) {
  std::vector<std::unique_ptr<Stream>> stale;  // destroyed after the mutex is released
  const std::lock_guard lock(mutex_);
  const Clock::time_point now = Clock::now();
  const auto is_stale = [&](const std::unique_ptr<Stream>& stream) {
    return now - stream->idle_since_ >= kIdle || stream->channel_ != channel ||
           stream->token_ != token;
  };
  if (std::any_of(idle_.begin(), idle_.end(), is_stale)) {
    const auto fit = std::stable_partition(idle_.begin(), idle_.end(), is_stale);
    stale.assign(std::make_move_iterator(idle_.begin()), std::make_move_iterator(fit));
    idle_.erase(idle_.begin(), fit);
  }
  *is_new = idle_.empty();
  if (*is_new) {
    if (leased_ >= kStreams || now < paused_until_) return {nullptr, {this}};
    idle_.push_back(std::make_unique<Stream>(channel, token));
  }
  Lease lease(idle_.back().release(), {this});
  idle_.pop_back();
  ++leased_;
  return lease;
}

void StreamPool::GiveBack::operator()(Stream* given) const {
  std::unique_ptr<Stream> stream(given);
  const std::lock_guard lock(pool->mutex_);
  --pool->leased_;
  if (stream->call_ && !stream->finished_ && stream->pending_ == 0) {
    stream->idle_since_ = Clock::now();
    pool->idle_.push_back(std::move(stream));
  } else if (stream->finished_ && !stream->has_answered_) {
    // Stop opening streams for a while, since the shard may be at its limit or a proxy may have no
    // route for them. That does not follow if the shard refused the lookup itself.
    const bool is_refusal = stream->context_.GetServerTrailingMetadata().count("ps-error") > 0 &&
                            stream->status_.error_code() != grpc::RESOURCE_EXHAUSTED;
    if (!is_refusal) pool->paused_until_ = Clock::now() + kPause;
  }
}

}  // namespace ps_client
