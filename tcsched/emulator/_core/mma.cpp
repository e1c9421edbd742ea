// mma.sync and wmma.
#include "memory.h"
#include "tiles.h"

namespace tcemu {
namespace {

// The options of mma and wmma.mma. The rows are those of D, A, B and C.
struct MmaOptions {
  explicit MmaOptions(const Op& op)
      : m(op.options[0]),
        n(op.options[1]),
        k(op.options[2]),
        a_type(Element(op.options[3])),
        b_type(Element(op.options[4])),
        accumulation{Element(op.options[5]), op.options[6] != 0},
        d(op.rows.data()),
        a(d + op.outputs),
        b(a + op.options[7]),
        c(d + op.rows.size() - op.outputs) {}

  u32 m, n, k;
  Element a_type, b_type;
  Accumulation accumulation;
  const u32 *d, *a, *b, *c;
};

// Each register of A or B holds 8 rows (for B, columns) of 16 bytes along K. A's go down first, then along K.
Mask mma(Warp& warp, const Op& op, Mask active) {
  if (!warp.converged(active)) return active;
  const MmaOptions p(op);
  const u32 depth = 16 / bytes_of(p.a_type), steps = p.k / depth, bands = p.m / 8;
  alignas(32) float registers[4 * 128], a[16 * 32], b[32 * 8], product[16 * 8];
  widen_fragment(registers, warp, p.b, steps, p.b_type);
  for (u32 step = 0; step < steps; ++step) transpose(b + step * depth * 8, registers + step * depth * 8, 8, depth);
  widen_fragment(registers, warp, p.a, steps * bands, p.a_type);
  for (u32 step = 0; step < steps; ++step)
    for (u32 row = 0; row < p.m; ++row)
      for (u32 k = 0; k < depth; k += 8)
        std::memcpy(a + row * p.k + step * depth + k, registers + (step * p.m + row) * depth + k, 8 * sizeof(float));
  multiply(product, {a, p.k, 1}, b, p.m, 8, p.k);
  const u32 per_band = op.outputs / bands;
  for (u32 band = 0; band < bands; ++band)
    accumulate_fragment(warp, p.d + band * per_band, p.c + band * per_band, product + band * 64, p.accumulation);
  warp.block->count_macs(op, p.m * p.n * p.k);
  return 0;
}

// PTX leaves a wmma fragment's layout open. Here its registers hold the matrix's bytes in the order of its .row or
// .col, repeated if there is room, and an accumulator is always by rows. No GPU does this, so a kernel that counts on
// one GPU's layout gives wrong results here too. Further options: A is by columns, B is by columns.
Mask wmma(Warp& warp, const Op& op, Mask active) {
  if (!warp.converged(active)) return active;
  const MmaOptions p(op);
  alignas(32) float a[512], b[512], b_by_rows[512], product[256];
  widen_fragment(a, warp, p.a, p.m * p.k * bytes_of(p.a_type) / sizeof(Row), p.a_type);
  widen_fragment(b, warp, p.b, p.n * p.k * bytes_of(p.b_type) / sizeof(Row), p.b_type);
  if (op.options[9]) transpose(b_by_rows, b, p.n, p.k);
  multiply(product, op.options[8] ? Tile{a, 1, p.m} : Tile{a, p.k, 1}, op.options[9] ? b_by_rows : b, p.m, p.n, p.k);
  const u32 per_register = p.m * p.n / op.outputs;
  for (u32 i = 0; i < op.outputs; ++i)
    accumulate(warp.row(p.d[i]), warp.row(p.c[i]), product + i * per_register, p.accumulation);
  warp.block->count_macs(op, p.m * p.n * p.k);
  return 0;
}

// A matrix as memory holds it. The last row is the stride. Options: lines, their length, element size, transposed.
struct StoredMatrix {
  explicit StoredMatrix(const Op& op)
      : lines(op.options[0]), length(op.options[1]), element(op.options[2]), transposed(op.options[3]) {}

  u32 lines, length, element;
  bool transposed;
  alignas(16) u8 bytes[1024];

  u32 size() const { return lines * length * element; }

  void flip(u32 rows, u32 columns) {
    u8 before[sizeof bytes];
    std::memcpy(before, bytes, size());
    for (u32 row = 0; row < rows; ++row)
      for (u32 column = 0; column < columns; ++column)
        copy_piece(bytes + (column * rows + row) * element, before + (row * columns + column) * element, element);
  }

  // Calls move(access, where in `bytes` each piece belongs). Pieces go down the lines first, as ldmatrix takes them.
  template <class Move> void each_access(Warp& warp, const Op& op, Move move) const {
    const u64 start = address_of(warp, op.addresses[0], 0);
    const u32* strides = warp.row(op.rows.back());
    for (u32 lane = 1; lane < kLanes; ++lane)
      if (address_of(warp, op.addresses[0], lane) != start || strides[lane] != strides[0])
        fail("divergence", lane, "the lanes give different addresses or strides");
    const u32 line_bytes = length * element, piece = std::min(line_bytes, 16u);
    const u64 stride = u64{strides[0]} * element;
    check_alignment(start, std::min(line_bytes, 32u), 0);
    if (stride % piece)
      fail("misaligned", 0, "a stride of %u elements is not a multiple of %u bytes", strides[0], piece);
    warp.order_lanes();
    const Location location = resolve(op.addresses[0].space, start);
    Access access{location.space, 0, piece, Order::Collective, false, {}};
    u32 places[kLanes], lane = 0;
    for (u32 top = 0; top < lines; top += 8)
      for (u32 along = 0; along < line_bytes; along += piece) {
        for (u32 line = top; line < top + 8; ++line, ++lane) {
          access.address[lane] = location.address + line * stride + along;
          places[lane] = line * line_bytes + along;
        }
        if (lane < kLanes && (top + 8 < lines || along + piece < line_bytes)) continue;
        access.lanes = kAllLanes >> (kLanes - lane);
        move(access, places);
        lane = 0;
      }
  }
};

Mask wmma_load(Warp& warp, const Op& op, Mask active) {
  if (!warp.converged(active)) return active;
  StoredMatrix matrix(op);
  matrix.each_access(warp, op, [&](const Access& access, const u32* places) {
    Piece pieces[kLanes];
    load(warp, op, access, pieces);
    for (u32 lane : each(access.lanes)) copy_piece(matrix.bytes + places[lane], pieces[lane].bytes, access.size);
  });
  if (matrix.transposed) matrix.flip(matrix.lines, matrix.length);
  for (u32 i = 0; i < op.outputs; ++i)
    std::memcpy(warp.row(op.rows[i]), matrix.bytes + i * sizeof(Row) % matrix.size(), sizeof(Row));
  return 0;
}

Mask wmma_store(Warp& warp, const Op& op, Mask active) {
  if (!warp.converged(active)) return active;
  StoredMatrix matrix(op);
  for (u32 i = 0; i + 1 < op.rows.size(); ++i)
    std::memcpy(matrix.bytes + i * sizeof(Row), warp.row(op.rows[i]), sizeof(Row));
  if (matrix.transposed) matrix.flip(matrix.length, matrix.lines);
  matrix.each_access(warp, op, [&](const Access& access, const u32* places) {
    Piece pieces[kLanes];
    for (u32 lane : each(access.lanes)) copy_piece(pieces[lane].bytes, matrix.bytes + places[lane], access.size);
    store(warp, op, access, pieces);
  });
  return 0;
}

}  // namespace

void add_mma_operations(Operations& table) {
  table["mma"] = mma;
  table["wmma.mma"] = wmma;
  table["wmma.load"] = wmma_load;
  table["wmma.store"] = wmma_store;
}

}  // namespace tcemu
