// Makes the reads that test_cpp.py asks for: a line of words in, a line of JSON out.
//
//   get|sum|mean THREADS ENCODING "SNAPSHOT" "LABEL" MILLISECONDS TABLES
//   and for each table: "NAME" IDS LENGTHS WEIGHTS, where a list is its size and then its items
//
// The answer is a list with that of each thread. They share one client.
#include <ps_client/client.h>

#include <future>
#include <iomanip>
#include <iostream>
#include <sstream>

namespace {

template <class T>
std::istream& operator>>(std::istream& in, std::vector<T>& items) {
  size_t size = 0;
  in >> size;
  items.resize(size);
  for (T& item : items) in >> item;
  return in;
}

// As a JSON string of its bytes in hexadecimal.
template <class T>
std::string Hex(const std::vector<T>& items) {
  std::string text = "\"";
  for (size_t i = 0; i < items.size() * sizeof(T); ++i) {
    const unsigned char byte = reinterpret_cast<const unsigned char*>(items.data())[i];
    text += {"0123456789abcdef"[byte >> 4], "0123456789abcdef"[byte & 15]};
  }
  return text + '"';
}

void Print(std::ostream& out, const ps_client::Rows& rows) {
  out << "\"values\": " << Hex(rows.Decoded()) << ", \"data\": " << Hex(rows.data)
      << ", \"steps\": " << Hex(rows.steps) << ", \"raw_ids\": " << Hex(rows.raw_ids)
      << ", \"overflowed\": " << Hex(rows.overflowed);
}

void Print(std::ostream& out, const ps_client::Pooled& pooled) {
  out << "\"values\": " << Hex(pooled.values);
}

template <class Table>
std::string Json(const ps_client::Answer<Table>& answer) {
  std::ostringstream out;
  out << "{\"snapshot\": " << std::quoted(answer.snapshot) << ", \"tables\": [";
  for (const Table& table : answer.tables) {
    out << (&table == answer.tables.data() ? "{" : ", {") << "\"dim\": " << table.dim
        << ", \"missing\": " << Hex(table.missing) << ", ";
    Print(out, table);
    out << "}";
  }
  return out.str() + "]}";
}

std::string Json(const ps_client::Error& error) {
  std::ostringstream out;
  out << "{\"code\": " << error.code() << ", \"transient\": " << error.transient()
      << ", \"error\": " << std::quoted(error.what()) << "}";
  return out.str();
}

void Serve(const ps_client::Client& client, std::istringstream in) {
  std::string call;
  int threads = 0, encoding = 0;
  int64_t milliseconds = 0;
  size_t tables = 0;
  ps_client::ReadOptions options;
  in >> call >> threads >> encoding >> std::quoted(options.snapshot) >>
      std::quoted(options.label) >> milliseconds >> tables;
  options.encoding = static_cast<ps_client::Encoding>(encoding);
  options.timeout = std::chrono::milliseconds(milliseconds);
  std::vector<ps_client::Bags> bags(tables);
  std::vector<ps_client::Ids> ids;
  for (ps_client::Bags& each : bags) {
    in >> std::quoted(each.table) >> each.ids >> each.lengths >> each.weights;
    ids.push_back({each.table, each.ids});
  }

  const auto read = [&] {
    using ps_client::Pooling;
    try {
      if (call == "get") return Json(client.GetMany(ids, options));
      return Json(client.Pool(bags, call == "sum" ? Pooling::kSum : Pooling::kMean, options));
    } catch (const ps_client::Error& error) {
      return Json(error);
    }
  };
  std::vector<std::future<std::string>> answers;
  for (int i = 0; i < threads; ++i) answers.push_back(std::async(std::launch::async, read));
  for (auto& answer : answers) std::cout << (&answer == answers.data() ? "[" : ",") << answer.get();
  std::cout << "]" << std::endl;
}

}  // namespace

// Its argument is how many milliseconds it may take to find the fleet.
int main(int, char** arguments) {
  try {
    auto options = ps_client::Options::FromEnv();
    options.timeout = std::chrono::milliseconds(std::stoi(arguments[1]));
    const ps_client::Client client(options);
    std::cout << "[{}]" << std::endl;
    for (std::string line; std::getline(std::cin, line);) Serve(client, std::istringstream(line));
  } catch (const ps_client::Error& error) {
    std::cout << "[" << Json(error) << "]" << std::endl;
  }
}
