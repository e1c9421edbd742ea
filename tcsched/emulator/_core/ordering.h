// Finds races between blocks in global memory, for kernels that are able to order one block after another.
//
// Within a cluster, its vector clocks tell what came first. Between clusters, each release joins the release sequence
// of its address, and an acquire learns of that whole sequence so far.
#pragma once

#include <array>
#include <deque>
#include <map>
#include <mutex>
#include <unordered_map>
#include <vector>

#include "clock.h"

namespace tcemu {

struct ReleaseSequence;
using Releases = std::map<const ReleaseSequence*, u32>;  // the first so many of each sequence

struct ReleaseSequence {
  u32 length = 0;
  Releases earlier;  // what its releasers had acquired
};

// The part of a warp's clock that reaches beyond its cluster. Clocks share it, so it never changes once it is made.
struct GridClock {
  Releases acquired;
  Releases observed;         // by relaxed reads, which the next fence turns into acquires
  std::vector<u32> flushed;  // the part of `seen` that came before a fence, which a relaxed write releases
};

// What a fence of the whole GPU's scope does.
void fence_grid(Warp&, Semantics);

// One for each launch.
class Ordering {
 public:
  // A strong access holds this from its read to its write.
  std::mutex strong_accesses;

  // `offset` is for messages. An access that is not remembered is still checked against those that are.
  void read(Warp&, const Op&, u32 lane, const u8* host, u32 size, u64 offset, bool remember);
  void write(Warp&, const Op&, u32 lane, const u8* host, u32 size, u64 offset);

 private:
  struct Use {
    u64 bytes;  // a bit for each of 64
    u64 cluster;
    u32 rank, agent, epoch;
    const Op* op;
    bool writes;

    bool continues_in(const Use& next) const {
      return cluster == next.cluster && agent == next.agent && epoch == next.epoch && op == next.op;
    }
  };
  struct Uses {
    std::vector<Use> writes, reads;
  };
  struct Shard {
    std::mutex mutex;
    std::unordered_map<u64, Uses> uses;  // by host address / 64
  };
  struct Release {
    const ReleaseSequence* sequence;
    u32 position;
    std::vector<u32> seen;
  };

  template <class Visit> void each_uses(const u8* host, u32 size, Use, Visit);
  void check(const Use& earlier, const Use& now, const Warp&, u32 lane, u64 offset);
  bool precedes(const Use& earlier, const Warp&);
  void acquire(Warp&, const Op&, const u8* host);
  void release(Warp&, const Op&, const u8* host);

  std::array<Shard, 64> shards_;
  std::deque<ReleaseSequence> sequences_;
  std::unordered_map<const u8*, ReleaseSequence*> sequence_at_;
  std::mutex releases_mutex_;
  std::unordered_map<u64, std::vector<Release>> releases_;  // by cluster
};

}  // namespace tcemu
