// A read: its ids divided among the shards, a lookup at each, and their answers joined.
#include "ps_client/client.h"

#include <algorithm>
#include <limits>
#include <numeric>
#include <utility>

#include "fleet.h"
#include "labels.h"
#include "rows.h"

namespace ps_client {
namespace {

template <class T>
void Append(std::string* packed, T item) {
  packed->append(reinterpret_cast<const char*>(&item), sizeof(T));
}

void CheckAnswer(bool fits) {
  if (!fits) throw Error(grpc::INTERNAL, "a shard's answer does not fit the request");
}

// One shard's part of a read.
struct Share {
  struct Origin {
    size_t table, position;
  };

  void AddTable(const std::string& name) {
    request.add_tables(name);
    request.add_counts(0);
  }

  // Adds an id to the table that was added last.
  void AddId(int64_t id, size_t position) {
    const int table = request.counts_size() - 1;
    request.set_counts(table, request.counts(table) + 1);
    Append(request.mutable_ids(), id);
    origins.push_back({static_cast<size_t>(table), position});
  }

  // The next matrix of the answer. Each starts at a multiple of 8 bytes.
  const char* TakeMatrix(size_t bytes) {
    if (bytes == 0) return nullptr;
    const size_t start = (bytes_taken + 7) / 8 * 8;
    bytes_taken = start + bytes;
    CheckAnswer(bytes_taken <= response.values().size());
    return &response.values()[start];
  }

  size_t shard = 0;
  rpc::LookupRequest request;
  // For each of the request's ids, where the caller had it.
  std::vector<Origin> origins;
  rpc::LookupResponse response;
  // How much of the answer has been joined.
  size_t bytes_taken = 0, ids_taken = 0;
};

class Read {
 public:
  Read(const Fleet& fleet, const ReadOptions& options)
      : fleet_(fleet),
        options_(options),
        deadline_(After(options.timeout.value_or(fleet.options().timeout))),
        shares_(fleet.size()) {
    if (!options.snapshot.empty() && !options.label.empty()) {
      throw Error(grpc::INVALID_ARGUMENT, "give a snapshot or a label, not both");
    }
    for (size_t shard = 0; shard < fleet.size(); ++shard) {
      shares_[shard].shard = shard;
      shares_[shard].request.set_model(fleet.options().model);
    }
  }

  // Before `Ask`, there is a share for each shard. After it, only for those that were asked.
  std::vector<Share>& shares() { return shares_; }
  const std::string& snapshot() const { return shares_[0].response.snapshot().name(); }

  void Ask() {
    if (!options_.label.empty()) return AskByLabel();
    // A shard that is down must not stop a read that has no need of it.
    const auto is_idle = [](const Share& share) { return share.origins.empty(); };
    const bool all_idle = std::all_of(shares_.begin(), shares_.end(), is_idle);
    shares_.erase(std::remove_if(shares_.begin() + all_idle, shares_.end(), is_idle),
                  shares_.end());
    Call(options_.snapshot, "");
  }

  // Repeats the read without an encoding, at the snapshot that has just been read, if any.
  void AskAgainExact() {
    options_.encoding = Encoding::kExact;
    Call(std::string(snapshot()), "");
  }

  const rpc::Schema& SchemaOf(size_t table) const {
    const auto index = static_cast<int>(table);
    const rpc::Schema& first = shares_[0].response.tables(index).schema();
    for (const Share& share : shares_) {
      const rpc::Schema& other = share.response.tables(index).schema();
      if (other.dim() != first.dim() || other.dtype() != first.dtype() ||
          other.kind() != first.kind()) {
        throw Error(grpc::ABORTED, "table '" + first.name() +
                                       "' differs between shards, as it does while it is "
                                       "re-created; read again");
      }
    }
    return first;
  }

  Encoding EncodingOf(const rpc::Schema& schema) const {
    return schema.kind() == rpc::TABLE_KIND_EMBEDDING ? options_.encoding : Encoding::kExact;
  }

  // Turns a field of positions in each shard's ids into positions in each table's.
  template <class Table>
  void Gather(const std::string& (rpc::LookupResponse::*field)() const, std::vector<Table>& tables,
              std::vector<size_t> Table::* positions) const {
    for (const Share& share : shares_) {
      const std::string& packed = (share.response.*field)();
      for (size_t i = 0; i < packed.size() / sizeof(uint32_t); ++i) {
        const auto at = Load<uint32_t>(packed.data(), i);
        CheckAnswer(at < share.origins.size());
        (tables[share.origins[at].table].*positions).push_back(share.origins[at].position);
      }
    }
    for (Table& table : tables) std::sort((table.*positions).begin(), (table.*positions).end());
  }

 private:
  // Shards resolve a label by themselves. Only if they disagree do we ask where it points, and
  // again if it has moved on meanwhile and that snapshot has expired. The deadline bounds this.
  void AskByLabel() {
    for (std::string listed;;) {
      try {
        return Call(listed, listed.empty() ? options_.label : "");
      } catch (const Error& error) {
        if (error.code() != grpc::NOT_FOUND) throw;
        std::string newer = ResolveLabel(fleet_, options_.label, deadline_);
        if (newer == listed) throw;
        listed = std::move(newer);
      }
    }
  }

  void Call(const std::string& snapshot, const std::string& label) {
    std::vector<Fleet::Call> calls;
    for (Share& share : shares_) {
      share.request.set_snapshot(snapshot);
      share.request.set_label(label);
      share.request.set_encoding(static_cast<rpc::Encoding>(options_.encoding));
      calls.push_back({share.shard, &share.request, &share.response});
    }
    fleet_.CallAll("Lookup", std::move(calls), deadline_);
    std::vector<const rpc::Snapshot*> parts;
    for (const Share& share : shares_) {
      CheckAnswer(share.response.tables_size() == share.request.tables_size());
      parts.push_back(&share.response.snapshot());
    }
    if (!AreOneSnapshot(parts, label)) {
      throw Error(grpc::NOT_FOUND,
                  "snapshot '" + parts[0]->name() + "' is missing on some shards; use another");
    }
  }

  const Fleet& fleet_;
  ReadOptions options_;
  const Deadline deadline_;
  std::vector<Share> shares_;
};

Rows JoinRows(Read& read, size_t table, size_t count) {
  const rpc::Schema& schema = read.SchemaOf(table);
  Rows rows;
  rows.dtype = static_cast<DataType>(schema.dtype());
  rows.dim = schema.dim();
  rows.encoding = read.EncodingOf(schema);
  rows.row_bytes = RowFormat{rows.dtype, rows.dim, rows.encoding}.Bytes();
  rows.data.resize(count * rows.row_bytes);
  rows.steps.resize(count);
  if (schema.raw_ids()) rows.raw_ids.resize(count, std::numeric_limits<int64_t>::max());
  for (Share& share : read.shares()) {
    const std::string &steps = share.response.steps(), &raw_ids = share.response.raw_ids();
    CheckAnswer(steps.size() == share.request.ids().size());
    const bool has_raw_ids = schema.raw_ids() && raw_ids.size() == steps.size();
    const size_t here = share.request.counts(static_cast<int>(table));
    const char* matrix = share.TakeMatrix(here * rows.row_bytes);
    for (size_t row = 0; row < here; ++row) {
      const size_t id = share.ids_taken++, position = share.origins[id].position;
      std::memcpy(rows.data.data() + position * rows.row_bytes, matrix + row * rows.row_bytes,
                  rows.row_bytes);
      rows.steps[position] = Load<int64_t>(steps.data(), id);
      if (has_raw_ids) rows.raw_ids[position] = Load<int64_t>(raw_ids.data(), id);
    }
  }
  return rows;
}

void CheckBags(const Bags& bags, Pooling mode) {
  const auto refuse = [&](const std::string& cure) {
    throw Error(grpc::INVALID_ARGUMENT, "table '" + bags.table + "' has " +
                                            std::to_string(bags.ids.size()) + " ids: " + cure);
  };
  const uint64_t total = std::accumulate(bags.lengths.begin(), bags.lengths.end(), uint64_t{0});
  if (total != bags.ids.size()) {
    refuse("its lengths must add up to that, not to " + std::to_string(total));
  }
  if (bags.weights.empty()) return;
  if (bags.weights.size() != bags.ids.size()) {
    refuse("give a weight for each, not " + std::to_string(bags.weights.size()));
  }
  if (mode != Pooling::kSum) refuse("only their sum takes weights");
}

// Every shard gets every bag, with only its own ids.
void DivideBags(const Fleet& fleet, const Bags& bags, bool weighted, std::vector<Share>& shares) {
  for (Share& share : shares) {
    share.request.set_pooling(rpc::POOLING_SUM);
    share.AddTable(bags.table);
    share.request.add_bags(static_cast<uint32_t>(bags.lengths.size()));
  }
  std::vector<uint32_t> lengths(shares.size());
  size_t position = 0;
  for (const uint32_t length : bags.lengths) {
    for (const size_t end = position + length; position < end; ++position) {
      Share& share = shares[fleet.ShardOf(bags.ids[position])];
      share.AddId(bags.ids[position], position);
      ++lengths[share.shard];
      if (weighted) {
        Append(share.request.mutable_weights(), bags.weights.empty() ? 1 : bags.weights[position]);
      }
    }
    for (Share& share : shares) {
      Append(share.request.mutable_lengths(), std::exchange(lengths[share.shard], 0));
    }
  }
}

Pooled JoinSums(Read& read, size_t table, const std::vector<uint32_t>& lengths, Pooling mode) {
  const rpc::Schema& schema = read.SchemaOf(table);
  const RowFormat format{DataType::kFloat32, schema.dim(), read.EncodingOf(schema)};
  const size_t dim = format.dim, row_bytes = format.Bytes();
  Pooled pooled{dim, std::vector<float>(lengths.size() * dim), {}};
  std::vector<float> part(dim);
  for (Share& share : read.shares()) {
    const char* matrix = share.TakeMatrix(lengths.size() * row_bytes);
    for (size_t bag = 0; bag < lengths.size(); ++bag) {
      format.Decode(matrix + bag * row_bytes, part.data());
      for (size_t i = 0; i < dim; ++i) pooled.values[bag * dim + i] += part[i];
    }
  }
  if (mode == Pooling::kMean) {  // here, as only we know of the ids on all shards
    for (size_t bag = 0; bag < lengths.size(); ++bag) {
      const auto length = static_cast<float>(std::max(lengths[bag], 1u));
      for (size_t i = 0; i < dim; ++i) pooled.values[bag * dim + i] /= length;
    }
  }
  return pooled;
}

}  // namespace

Client::Client(const Options& options) : fleet_(std::make_shared<Fleet>(options)) {}

Answer<Rows> Client::GetMany(const std::vector<Ids>& wanted, const ReadOptions& options) const {
  Read read(*fleet_, options);
  for (Share& share : read.shares()) share.request.set_with_steps(true);
  for (const auto& [table, ids] : wanted) {
    for (Share& share : read.shares()) share.AddTable(table);
    for (size_t i = 0; i < ids.size(); ++i) read.shares()[fleet_->ShardOf(ids[i])].AddId(ids[i], i);
  }
  read.Ask();

  Answer<Rows> answer{{}, read.snapshot()};
  for (size_t table = 0; table < wanted.size(); ++table) {
    answer.tables.push_back(JoinRows(read, table, wanted[table].ids.size()));
  }
  read.Gather(&rpc::LookupResponse::missing, answer.tables, &Rows::missing);
  read.Gather(&rpc::LookupResponse::overflowed, answer.tables, &Rows::overflowed);
  return answer;
}

Answer<Pooled> Client::Pool(const std::vector<Bags>& wanted, Pooling mode,
                            const ReadOptions& options) const {
  Read read(*fleet_, options);
  const bool weighted = std::any_of(wanted.begin(), wanted.end(),
                                    [](const Bags& bags) { return !bags.weights.empty(); });
  for (const Bags& bags : wanted) {
    CheckBags(bags, mode);
    DivideBags(*fleet_, bags, weighted, read.shares());
  }
  read.Ask();
  if (std::any_of(read.shares().begin(), read.shares().end(),
                  [](const Share& share) { return !share.response.overflowed().empty(); })) {
    read.AskAgainExact();  // the caller gets float32, which holds those sums
  }

  Answer<Pooled> answer{{}, read.snapshot()};
  for (size_t table = 0; table < wanted.size(); ++table) {
    answer.tables.push_back(JoinSums(read, table, wanted[table].lengths, mode));
  }
  read.Gather(&rpc::LookupResponse::missing, answer.tables, &Pooled::missing);
  return answer;
}

}  // namespace ps_client
