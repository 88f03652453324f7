#include "rows.h"

#include <cmath>
#include <cstdint>

namespace ps_client {
namespace {

constexpr size_t kScaleBiasBytes = 4;

float FromBits(uint32_t bits) { return Load<float>(&bits, 0); }

struct BFloat16 {
  explicit operator float() const { return FromBits(uint32_t{bits} << 16); }
  uint16_t bits;
};

struct Float16 {
  explicit operator float() const {
    const uint32_t exponent = bits >> 10 & 31, fraction = bits & 1023;
    const uint32_t wide_exponent = exponent == 31 ? 255 : exponent + 127 - 15;
    const float size = exponent == 0 ? static_cast<float>(fraction) * 0x1p-24f
                                     : FromBits(wide_exponent << 23 | fraction << 13);
    return std::copysign(size, FromBits(uint32_t{bits} << 16));
  }
  uint16_t bits;
};

// Calls `visit` with a value of the type that a row's values have, unless they are quantized.
template <class Visitor>
auto WithValueType(const RowFormat& format, Visitor visit) {
  switch (format.encoding == Encoding::kFloat16 ? DataType::kFloat16 : format.dtype) {
    case DataType::kFloat32:
      return visit(float{});
    case DataType::kFloat16:
      return visit(Float16{});
    case DataType::kBFloat16:
      return visit(BFloat16{});
    case DataType::kFloat64:
      return visit(double{});
    case DataType::kInt8:
      return visit(int8_t{});
    case DataType::kInt16:
      return visit(int16_t{});
    case DataType::kInt32:
      return visit(int32_t{});
    case DataType::kInt64:
      return visit(int64_t{});
    case DataType::kUInt8:
    case DataType::kBool:
      return visit(uint8_t{});
  }
  throw Error(grpc::UNIMPLEMENTED, "a table holds a type that this client lacks; upgrade it");
}

}  // namespace

size_t RowFormat::Bytes() const {
  if (encoding == Encoding::kInt8) return dim + kScaleBiasBytes;
  if (encoding == Encoding::kInt4) return (dim + 1) / 2 + kScaleBiasBytes;
  return dim * WithValueType(*this, [](auto value) { return sizeof(value); });
}

void RowFormat::Decode(const void* row, float* values) const {
  if (encoding == Encoding::kExact || encoding == Encoding::kFloat16) {
    return WithValueType(*this, [&](auto value) {
      for (size_t i = 0; i < dim; ++i) {
        values[i] = static_cast<float>(Load<decltype(value)>(row, i));
      }
    });
  }
  const auto* codes = static_cast<const uint8_t*>(row);
  const uint8_t* tail = codes + Bytes() - kScaleBiasBytes;
  const auto scale = static_cast<float>(Load<Float16>(tail, 0));
  const auto bias = static_cast<float>(Load<Float16>(tail, 1));
  // The product is exact, so it makes no difference whether the compiler fuses it with the sum.
  for (size_t i = 0; i < dim; ++i) {
    const int code = encoding == Encoding::kInt8 ? codes[i] : codes[i / 2] >> (i % 2 * 4) & 15;
    values[i] = static_cast<float>(code) * scale + bias;
  }
}

std::vector<float> Rows::Decoded() const {
  const RowFormat format{dtype, dim, encoding};
  std::vector<float> values(steps.size() * dim);
  for (size_t row = 0; row < steps.size(); ++row) {
    format.Decode(&data[row * row_bytes], &values[row * dim]);
  }
  return values;
}

}  // namespace ps_client
