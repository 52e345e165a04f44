#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <span>
#include <string_view>
#include <variant>

namespace paceline {

/// Adds pushes to the table as they are, with no mean and no scale.
struct Add {};

/// Stores nothing: after a round, the weights are the mean of its pushes, even if that is not finite. On shards, a
/// cut leaves each worker the mean that it has.
struct Mean {};

// Each optimizer's settings mean what they do in torch.optim. `lr` is the rate for the synchronous global batch.
// When pushes are applied singly, momentum is by default DANA: Nesterov's step, with one buffer for each worker.

struct Sgd {
  float lr = 1e-3F;
  float momentum = 0;
  float weight_decay = 0;
  bool nesterov = false;
};

struct Adam {
  float lr = 1e-3F;
  double beta1 = 0.9;
  double beta2 = 0.999;
  float eps = 1e-8F;
  float weight_decay = 0;
};

struct AdamW {
  float lr = 1e-3F;
  double beta1 = 0.9;
  double beta2 = 0.999;
  float eps = 1e-8F;
  float weight_decay = 1e-2F;
};

struct AdaGrad {
  float lr = 1e-2F;
  float lr_decay = 0;
  float weight_decay = 0;
  float initial_accumulator_value = 0;
  float eps = 1e-10F;
};

/// What the owner of a chunk does with a push.
using Rule = std::variant<Add, Sgd, Adam, AdamW, AdaGrad, Mean>;

/// A factor on the learning rate. It counts the samples of all workers, so it suits every mode.
struct Schedule {
  enum class Kind : std::uint8_t { constant, cosine, step };

  Kind kind = Kind::constant;
  std::uint64_t warmup_samples = 0;  ///< The factor rises in a line to 1 over these.
  std::uint64_t total_samples = 0;   ///< cosine: after the warm-up it falls, to reach 0 here.
  std::uint64_t step_samples = 0;    ///< step: it is multiplied by `gamma` at each multiple of this.
  double gamma = 0.1;
  std::uint32_t momentum_warmup_updates = 0;  ///< A dense table's Sgd::momentum rises in a line over the job's first.
};

/// The schedule's factor for an update on `samples` that begins once the job has seen `position`.
[[nodiscard]] double rate_factor(const Schedule& schedule, std::uint64_t position, std::uint64_t samples);

/// An update is one step on the mean of some pushes.
struct Quorum {
  std::uint32_t pushes = 1;
  /// Whether they must be different workers', each of which waits for the update unless it has a newer version to read.
  bool distinct = true;
  /// Whether a push is dropped if the chunk has been updated since the weights that it was made from.
  bool drops_late = true;
};

/// What is done about the staleness of a single push; docs/reference/consistency.md has the formulas.
enum class Correction : std::uint8_t {
  automatic,  ///< DANA for a rule with momentum, as Adam's first moment is, and otherwise none.
  none,
  dana,
  scaled,
  dutta,
  dynsgd,
  dc_asgd,
};
/// In that order. A function that takes a name throws Error if there is no such.
[[nodiscard]] std::span<const std::string_view> correction_names();
[[nodiscard]] Correction correction_called(std::string_view name);

/// Names a scheduler of your own; see Policy.
class Plugin {
 public:
  Plugin() = default;
  /// `file_name` is that of one of the shards' Options::plugins. `settings` are NAME=VALUE, with spaces or commas
  /// between. Throws Error if they have more than 1,000 bytes together.
  explicit Plugin(std::string_view file_name, std::string_view settings = {});

  [[nodiscard]] std::string_view file_name() const { return {text_.data(), name_bytes_}; }
  [[nodiscard]] std::string_view settings() const { return {text_.data() + name_bytes_, settings_bytes_}; }

 private:
  // In place, so that a Consistency has no destructor: GCC 12 would miscompile `co_await f(x ? bsp() : asp())`.
  std::array<char, 1000> text_{};
  std::size_t name_bytes_ = 0;
  std::size_t settings_bytes_ = 0;
};

enum class Codec : std::uint8_t { none, bf16, fp16, top_k, int8, int4 };
/// In that order.
[[nodiscard]] std::span<const std::string_view> codec_names();
[[nodiscard]] Codec codec_called(std::string_view name);

/// Shrinks a dense table's pushes and pulls. What a message leaves out goes with a later one; see
/// docs/reference/compression.md.
struct Compression {
  Codec codec = Codec::none;
  double share = 0.01;  ///< Of the values that a push under top_k sends, up to 0.5.
};

/// When a push is applied, and what a read may see. Start from bsp(), ssp(), asp(), allreduce(), gossip() or
/// mode_preset().
struct Consistency {
  /// Whether an update waits for a push from every worker, and takes their mean. Otherwise each is applied singly.
  bool in_rounds = true;
  /// How many clocks a reader may be ahead of the slowest worker; or under gossip, may take while its exchange
  /// travels. Empty for no bound.
  std::optional<std::uint32_t> staleness = 0;
  /// The factor on the rate for a push that is applied singly. Empty for 1/P with SGD and 1/√P otherwise, to which Adam
  /// rises from 1/P over a dense table's first 100 clocks.
  std::optional<float> push_scale;
  /// Whether the workers own the chunks themselves, so that the table needs no shard. In rounds they form a ring, and
  /// otherwise they gossip.
  bool on_ring = false;
  /// How many clocks beyond `staleness` the fastest worker may be let run, up to 1,000.
  std::uint32_t stretch = 0;
  std::optional<Quorum> quorum;
  Correction correction = Correction::automatic;
  /// C over the rate for Dutta's, and λ for DC-ASGD. Empty for 0.005 and 0.04.
  std::optional<float> correction_strength;
  std::optional<Plugin> plugin;
  Compression compression;
  /// A stale read is of where the weights will be after so many pushes from each other worker, if they move as they
  /// have lately. 0 turns it off, and a round ignores it. Empty for the default in docs/reference/consistency.md.
  std::optional<float> look_ahead;
  /// Cuts the table into so many runs of tensors, of about equal size, for Table::begin_fragment(). Up to 1,000.
  std::uint32_t fragments = 1;
};

[[nodiscard]] Consistency bsp();
[[nodiscard]] Consistency ssp(std::uint32_t staleness);
[[nodiscard]] Consistency asp();
/// BSP by ring all-reduce. Every worker must take every step, and a step overwrites the gradients.
[[nodiscard]] Consistency allreduce();
/// Each worker runs the rule on a replica of its own, and averages that with one peer's while it computes. A cut gives
/// all the mean of the replicas, and of the rule's states.
[[nodiscard]] Consistency gossip(std::uint32_t staleness = 3);

[[nodiscard]] std::span<const std::string_view> mode_names();

/// Each mode takes what it has a use for.
struct ModeSettings {
  std::uint32_t staleness = 3;
  std::uint32_t stretch = 12;
  std::uint32_t quorum = 2;
};
/// The preset called `mode`. Throws Error if there is none.
[[nodiscard]] Consistency mode_preset(std::string_view mode, const ModeSettings& settings = {});

}  // namespace paceline
