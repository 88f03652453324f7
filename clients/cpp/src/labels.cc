#include "labels.h"

#include <algorithm>
#include <map>
#include <utility>

namespace ps_client {
namespace {

using Lists = std::vector<rpc::ListSnapshotsResponse>;

constexpr char kLatest[] = "latest";

// The newest snapshot that is at one step, and on every shard.
std::string Latest(const Lists& lists) {
  std::map<std::string, std::vector<const rpc::Snapshot*>> snapshots;
  for (const auto& list : lists) {
    for (const rpc::Snapshot& part : list.snapshots()) snapshots[part.name()].push_back(&part);
  }
  std::pair<double, std::string> newest;
  for (const auto& [name, parts] : snapshots) {
    if (parts.size() == lists.size() && AreOneSnapshot(parts, kLatest)) {
      newest = std::max(newest, {parts[0]->time(), name});
    }
  }
  return newest.second;
}

// Where the promotion with the highest version on any shard put the label.
std::string Promoted(const Lists& lists, const std::string& name) {
  std::pair<uint64_t, std::string> last;
  for (const auto& list : lists) {
    for (const rpc::Label& label : list.labels()) {
      if (label.name() != name) continue;
      for (const auto& promotion : label.history()) {
        last = std::max(last, {promotion.version(), promotion.snapshot()});
      }
    }
  }
  return last.second;
}

}  // namespace

bool AreOneSnapshot(const std::vector<const rpc::Snapshot*>& parts, const std::string& label) {
  return std::all_of(parts.begin(), parts.end(), [&](const rpc::Snapshot* part) {
    const rpc::Progress &ours = part->progress(), &first = parts[0]->progress();
    return part->name() == parts[0]->name() && part->token() == parts[0]->token() &&
           (label != kLatest ||
            (ours.settled() && ours.epoch() == first.epoch() && ours.step() == first.step()));
  });
}

std::string ResolveLabel(const Fleet& fleet, const std::string& label, Deadline deadline) {
  rpc::ListSnapshotsRequest request;
  request.set_model(fleet.options().model);
  Lists lists(fleet.size());
  std::vector<Fleet::Call> calls;
  for (size_t shard = 0; shard < fleet.size(); ++shard) {
    calls.push_back({shard, &request, &lists[shard]});
  }
  fleet.CallAll("ListSnapshots", std::move(calls), deadline);

  std::string snapshot = label == kLatest ? Latest(lists) : Promoted(lists, label);
  if (snapshot.empty()) {
    const char* cure = label == kLatest ? "take a snapshot at one step" : "promote a snapshot";
    throw Error(grpc::NOT_FOUND,
                "model '" + request.model() + "' has no label '" + label + "'; " + cure);
  }
  return snapshot;
}

}  // namespace ps_client
