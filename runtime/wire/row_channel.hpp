#pragma once

#include <functional>

#include "runtime/wire/peer.hpp"
#include "runtime/wire/row_message.hpp"

namespace paceline {

/// One end of a sparse table's lane. It has each piece written into a buffer of its own as one comes free, so an
/// operation of any size takes bounded memory, and a peer on shared memory sees nothing else. It must live until it is
/// idle.
class RowChannel {
 public:
  struct Piece {
    RowMessage message;
    std::size_t bytes = 0;
  };
  /// Writes the next piece, if there is one. The buffer is aligned, and has the window's slot_bytes.
  using Source = std::function<std::optional<Piece>(float* buffer)>;

  RowChannel(Peer& peer, Lane lane, Window window, Source source);
  RowChannel(const RowChannel&) = delete;
  RowChannel& operator=(const RowChannel&) = delete;

  /// The source has more.
  void pump();
  /// It touches the peer and the source no more.
  void close() { peer_ = nullptr; }
  [[nodiscard]] bool is_idle() const;

 private:
  struct Buffer final : Done {
    void on_done(bool sent) override;
    RowChannel* channel = nullptr;
  };

  Peer* peer_;
  Lane lane_;
  Source source_;
  std::size_t stride_bytes_;
  std::shared_ptr<Arena> arena_;
  std::vector<Buffer> buffers_;
};

}  // namespace paceline
