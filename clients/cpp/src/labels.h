// Which snapshot a label stands for on a fleet, whose shards hear of a change one by one.
#pragma once

#include <string>
#include <vector>

#include "fleet.h"
#include "ps_core/v1/service.pb.h"

namespace ps_client {

namespace rpc = raw_embedding_streaming::v1;

// Whether these are parts of one snapshot that may bear the label. Only "latest" needs one step.
bool AreOneSnapshot(const std::vector<const rpc::Snapshot*>& parts, const std::string& label);

// The name of the label's snapshot, from every shard's list. Throws NOT_FOUND if it has none.
std::string ResolveLabel(const Fleet& fleet, const std::string& label, Deadline deadline);

}  // namespace ps_client
