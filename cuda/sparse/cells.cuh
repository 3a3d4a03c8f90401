// Looking up cells: a hash table, and a Bloom filter that rules out most absent cells at less cost.
#pragma once

#include "common/fill.h"
#include "common/sort.h"
#include "sparse/geometry.cuh"

namespace jax_ext::sparse {

// A hash set of cells for each sample, with open addressing. A slot holds an id, from which
// `cell_of` recovers the whole cell, so the size of the grid does not matter. The bits of a slot
// that the id does not need hold a fingerprint of the hash, which rejects nearly every mismatch
// without reading the cell.
class CellTable {
 public:
  // For ids below `ids`. There must be more slots than cells, so that every probe ends.
  CellTable(Call& call, int64_t slots, int64_t ids)
      : size_(std::min<int64_t>(slots, UINT32_MAX)), id_mask_((uint64_t{1} << bits_for(ids)) - 1) {
    slots_ = call.workspace.take<uint32_t>(call.batch() * size_);
  }

  // What must be filled before the first insertion.
  Fill emptying(const Call& call) const { return {slots_, call.batch() * size_ * 4, 0xff}; }

  __host__ __device__ uint32_t size() const { return size_; }

  __device__ CellTable of_sample(int64_t sample) const {
    CellTable own = *this;
    own.slots_ += sample * size_;
    return own;
  }

  // If several ids are inserted for one cell, the lowest stays. Each of the others is returned by
  // exactly one call, though not always by the call that inserted it. A call that finds no other id
  // for its cell returns -1.
  template <typename CellOf>
  __device__ int32_t insert(const Cell& cell, int32_t id, CellOf cell_of) const {
    for (Probe probe = start(cell);; advance(probe)) {
      const uint32_t entry = probe.tag | id, found = atomicCAS(slots_ + probe.slot, kEmpty, entry);
      if (found == kEmpty) return -1;
      if ((found & ~id_mask_) == probe.tag && cell_of(found & id_mask_) == cell) {
        return entry < found ? max(atomicMin(slots_ + probe.slot, entry), entry) & id_mask_ : id;
      }
    }
  }

  // The cell's id, or -1.
  __device__ int32_t find(const Cell& cell, const Cell* cells) const {
    for (Probe probe = start(cell);; advance(probe)) {
      const uint32_t found = __ldg(slots_ + probe.slot);
      if (found == kEmpty) return -1;
      if ((found & ~id_mask_) == probe.tag && cells[found & id_mask_] == cell)
        return found & id_mask_;
    }
  }

  // `find` for each cell that is wanted, and -1 for the rest, with their loads in flight together.
  template <int N>
  __device__ void find_each(const Cell (&queries)[N], const bool (&wanted)[N], const Cell* cells,
                            int32_t (&ids)[N]) const {
    Probe probes[N];
    uint32_t entries[N];
    Cell held[N];
#pragma unroll
    for (int i = 0; i < N; ++i) {
      probes[i] = start(queries[i]);
      entries[i] = wanted[i] ? __ldg(slots_ + probes[i].slot) : kEmpty;
    }
#pragma unroll
    for (int i = 0; i < N; ++i) {
      while (entries[i] != kEmpty && (entries[i] & ~id_mask_) != probes[i].tag) {
        advance(probes[i]);
        entries[i] = __ldg(slots_ + probes[i].slot);
      }
      ids[i] = entries[i] == kEmpty ? -1 : static_cast<int32_t>(entries[i] & id_mask_);
    }
#pragma unroll
    for (int i = 0; i < N; ++i) held[i] = ids[i] >= 0 ? cells[ids[i]] : queries[i];
#pragma unroll
    for (int i = 0; i < N; ++i) {
      if (!(held[i] == queries[i])) ids[i] = find(queries[i], cells);
    }
  }

  __device__ int32_t id_in(uint32_t slot) const {
    return slots_[slot] == kEmpty ? -1 : static_cast<int32_t>(slots_[slot] & id_mask_);
  }

 private:
  static constexpr uint32_t kEmpty = UINT32_MAX;
  struct Probe {
    uint32_t slot, tag;
  };

  __device__ Probe start(const Cell& cell) const {
    uint64_t hash = static_cast<uint32_t>(cell.batch) * 0x9e3779b97f4a7c15ull +
                    static_cast<uint32_t>(cell.at[0]) * 0xc2b2ae3d27d4eb4full +
                    static_cast<uint32_t>(cell.at[1]) * 0xd6e8feb86659fd93ull +
                    static_cast<uint32_t>(cell.at[2]) * 0xff51afd7ed558ccdull;
    hash = (hash ^ hash >> 32) * 0xbf58476d1ce4e5b9ull;
    return {__umulhi(hash >> 32, size_), static_cast<uint32_t>(hash) & ~id_mask_};
  }
  __device__ void advance(Probe& probe) const {
    if (++probe.slot == size_) probe.slot = 0;
  }

  uint32_t* slots_;
  uint32_t size_, id_mask_;
};

// A hash that four cells along x share.
__device__ inline uint32_t hash_of_four(const Cell& cell) {
  const uint32_t hash = cell.batch * 0x9e3779b1u + cell.at[0] * 0x85ebca77u +
                        cell.at[1] * 0xc2b2ae3du + (cell.at[2] >> 2) * 0x27d4eb2fu;
  return (hash ^ hash >> 15) * 0x2c1b3c6du;
}

// A variant of `CellTable` for kernel maps, which reads less memory. A slot holds the cell's linear
// index in the grid (its "number") beside its row, so a match needs no second read, and four cells
// along x start their probes in one 32-byte sector. Only a cell whose number does not fit the slot
// is compared with its row's coords.
class NumberedTable {
 public:
  NumberedTable(Call& call, int rows, const Shape& shape)
      : sectors_(std::min<int64_t>(int64_t{rows} * 3 / 4 + 1, UINT32_MAX / 4)),
        row_bits_(bits_for(rows)),
        shape_(shape) {
    slots_ = call.workspace.take<Slot>(call.batch() * sectors_ * 4);
    uint64_t batches = kInexact >> row_bits_;
    for (const int32_t size : shape.size) batches /= std::max(size, 1);
    exact_batches_ = std::min<uint64_t>(batches, INT32_MAX);
  }

  Fill emptying(const Call& call) const { return {slots_, call.batch() * sectors_ * 32, 0xff}; }

  __device__ NumberedTable of_sample(int64_t sample) const {
    NumberedTable own = *this;
    own.slots_ += sample * sectors_ * 4;
    return own;
  }

  // As `CellTable::insert`, for a cell inside the grid.
  template <typename CellOf>
  __device__ int32_t insert(const Cell& cell, int32_t row, CellOf cell_of) const {
    const Slot entry = tag_of(cell) | row;
    for (uint32_t slot = first_slot(cell);; slot = after(slot)) {
      const Slot found = atomicCAS(slots_ + slot, kEmpty, entry);
      if (found == kEmpty) return -1;
      if (holds(found, entry, cell, cell_of)) {
        return entry < found ? row_in(max(atomicMin(slots_ + slot, entry), entry)) : row;
      }
    }
  }

  // As `CellTable::find_each`. A query that is outside the grid must have a coordinate of -1.
  template <int N>
  __device__ void find_each(const Cell (&queries)[N], const bool (&wanted)[N], const Cell* cells,
                            int32_t (&rows)[N]) const {
    uint32_t slots[N];
    Slot entries[N];
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const bool inside = (queries[i].at[0] | queries[i].at[1] | queries[i].at[2]) >= 0;
      slots[i] = first_slot(queries[i]);
      entries[i] = wanted[i] && inside ? __ldg(slots_ + slots[i]) : kEmpty;
    }
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const Slot tag = tag_of(queries[i]);
      while (entries[i] != kEmpty &&
             !holds(entries[i], tag, queries[i], [&](int32_t row) { return cells[row]; })) {
        slots[i] = after(slots[i]);
        entries[i] = __ldg(slots_ + slots[i]);
      }
      rows[i] = entries[i] == kEmpty ? -1 : row_in(entries[i]);
    }
  }

 private:
  using Slot = unsigned long long;
  static constexpr Slot kEmpty = ~Slot{0}, kInexact = Slot{1} << 63;

  __device__ Slot tag_of(const Cell& cell) const {
    Slot number = cell.batch;
#pragma unroll
    for (int i = 0; i < 3; ++i)
      number = number * static_cast<uint32_t>(shape_.size[i]) + cell.at[i];
    return number << row_bits_ | (cell.batch < exact_batches_ ? 0 : kInexact);
  }

  __device__ int32_t row_in(Slot entry) const { return entry & ((1u << row_bits_) - 1); }

  template <typename CellOf>
  __device__ bool holds(Slot entry, Slot tag, const Cell& cell, CellOf cell_of) const {
    return (entry ^ tag) >> row_bits_ == 0 && (tag < kInexact || cell_of(row_in(entry)) == cell);
  }

  // The hash also rotates the four cells within their sector. Otherwise a plane of constant x, such
  // as a wall, would crowd every fourth slot.
  __device__ uint32_t first_slot(const Cell& cell) const {
    const uint32_t hash = hash_of_four(cell);
    return __umulhi(hash, sectors_) * 4 + (cell.at[2] + (hash >> 7)) % 4;
  }
  __device__ uint32_t after(uint32_t slot) const { return slot + 1 < sectors_ * 4 ? slot + 1 : 0; }

  Slot* slots_;
  uint32_t sectors_;
  int row_bits_;
  Shape shape_;
  int32_t exact_batches_;  // in which every cell's number fits
};

// A Bloom filter for each sample. Four cells along x share a word, so neighbours share a load.
class CellFilter {
 public:
  CellFilter(Call& call, int count) : size_(count) {
    words_ = call.workspace.take<unsigned long long>(call.batch() * size_);
  }

  Fill emptying(const Call& call) const { return {words_, call.batch() * size_ * 8, 0}; }

  __device__ CellFilter of_sample(int64_t sample) const {
    CellFilter own = *this;
    own.words_ += sample * size_;
    return own;
  }

  __device__ void insert(const Cell& cell) const {
    const Place place = place_of(cell);
    atomicOr(place.word, place.bits);
  }

  __device__ bool may_hold(const Cell& cell) const {
    const Place place = place_of(cell);
    return (~__ldg(place.word) & place.bits) == 0;
  }

 private:
  struct Place {
    unsigned long long *word, bits;
  };

  __device__ Place place_of(const Cell& cell) const {
    const uint32_t hash = hash_of_four(cell);
    const uint32_t pattern = hash * 0x297a2d39u;
    auto bit = [&](int shift) { return 1u << ((pattern >> shift) + cell.at[2]) % 32; };
    return {words_ + __umulhi(hash, size_), uint64_t{bit(12) | bit(17)} << 32 | bit(22) | bit(27)};
  }

  unsigned long long* words_;
  uint32_t size_;
};

// The rows of a coords array [samples, count, 4], found by their cells.
template <typename Table>
struct RowIndex {
  const Cell* cells;
  int count;
  Table table;
  CellFilter filter;

  // The first row of `sample` that holds `cell`, or -1.
  __device__ int32_t find(int64_t sample, const Cell& cell) const {
    return table.of_sample(sample).find(cell, cells + sample * count);
  }
};

// Optional outputs of indexing. A row is valid if it is inside the grid and the first in its cell.
struct RowValidity {
  bool* valid = nullptr;
  int32_t* duplicates = nullptr;  // for each sample
};

// Indexes the rows that lie inside `shape`. The next kernel may overlap this. Defined in find.cu.
template <typename Table = CellTable>
RowIndex<Table> index_rows(Call& call, const Tensor& coords, const Shape& shape,
                           RowValidity validity = {});

}  // namespace jax_ext::sparse
