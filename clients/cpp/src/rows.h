// The forms in which rows travel, as data.proto describes them.
#pragma once

#include <cstddef>
#include <cstring>

#include "ps_client/client.h"

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "packed arrays are little-endian");

namespace ps_client {

// Item `index` of a packed array, which need not be aligned.
template <class T>
T Load(const void* array, size_t index) {
  T item;
  std::memcpy(&item, static_cast<const char*>(array) + index * sizeof(T), sizeof(T));
  return item;
}

struct RowFormat {
  size_t Bytes() const;
  // Writes `dim` values.
  void Decode(const void* row, float* values) const;

  DataType dtype;
  size_t dim;
  Encoding encoding;
};

}  // namespace ps_client
