#include "labels.h"

#include <algorithm>
#include <functional>
#include <map>
#include <set>
#include <utility>

namespace ps_client {
namespace {

using Lists = std::vector<rpc::ListSnapshotsResponse>;

constexpr char kLatest[] = "latest";

// The tokens of the snapshots that the live model comes from. A rollback has abandoned the others.
std::set<std::string> Ancestry(const Lists& lists) {
  uint64_t order = 0;
  for (const auto& list : lists) order = std::max<uint64_t>(order, list.head().order());
  std::vector<std::string> frontier;
  std::multimap<std::string, std::string> parents;
  for (const auto& list : lists) {
    if (list.head().order() == order) frontier.push_back(list.head().snapshot());
    for (const rpc::Snapshot& part : list.snapshots()) parents.emplace(part.token(), part.parent());
  }
  std::set<std::string> found;
  while (!frontier.empty()) {
    const std::string token = std::move(frontier.back());
    frontier.pop_back();
    if (!found.insert(token).second) continue;
    const auto [first, last] = parents.equal_range(token);
    for (auto at = first; at != last; ++at) frontier.push_back(at->second);
  }
  return found;
}

// Throws if the snapshot is missing only on shards that have lost history.
void CheckNotLost(const Lists& lists, const std::string& model, const std::string& name) {
  std::string lost;
  for (size_t shard = 0; shard < lists.size(); ++shard) {
    const auto& parts = lists[shard].snapshots();
    const auto is_it = [&](const rpc::Snapshot& part) { return part.name() == name; };
    if (std::any_of(parts.begin(), parts.end(), is_it)) continue;
    if (lists[shard].lost_tables().empty()) return;
    lost += (lost.empty() ? "shard " : " and shard ") + std::to_string(shard);
  }
  if (lost.empty()) return;
  throw Error(grpc::ABORTED, lost + " has lost history of model '" + model +
                                 "', and with it the newest snapshot; see `ps-inspect models`");
}

// The last whole snapshot that the live model comes from, as `History.newest` in Python finds it.
std::string Latest(const Lists& lists, const std::string& model) {
  std::map<std::string, std::vector<const rpc::Snapshot*>> snapshots;
  for (const auto& list : lists) {
    for (const rpc::Snapshot& part : list.snapshots()) snapshots[part.name()].push_back(&part);
  }
  const std::set<std::string> ancestry = Ancestry(lists);
  std::set<std::pair<uint64_t, std::string>, std::greater<>> newest_first;
  for (const auto& [name, parts] : snapshots) {
    uint64_t order = 0;
    bool damaged = false;
    for (const rpc::Snapshot* part : parts) {
      order = std::max<uint64_t>(order, part->order());
      damaged |= !part->damage().empty();
    }
    if (!damaged && ancestry.count(parts[0]->token()) && AreOneSnapshot(parts, kLatest)) {
      newest_first.emplace(order, name);
    }
  }
  for (const auto& [order, name] : newest_first) {
    if (snapshots[name].size() == lists.size()) return name;
    CheckNotLost(lists, model, name);
  }
  return "";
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

  std::string snapshot = label == kLatest ? Latest(lists, request.model()) : Promoted(lists, label);
  if (snapshot.empty()) {
    const char* cure = label == kLatest ? "take a snapshot at one step" : "promote a snapshot";
    throw Error(grpc::NOT_FOUND,
                "model '" + request.model() + "' has no label '" + label + "'; " + cure);
  }
  return snapshot;
}

}  // namespace ps_client
