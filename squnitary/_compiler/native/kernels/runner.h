// One job as tasks: a block of rows times a piece of the circuit, up and then down.
//
// A tree is divided by its pieces, so that each thread reads only its own weights. A chain, whose
// pieces wait for each other, is divided by rows.
#pragma once

#include <atomic>
#include <deque>

#include "climber.h"
#include "results.h"
#include "sampler.h"
#include "sweep.h"

namespace squnitary {
namespace {

// The values of a job's blocks, between its forward pass and its gradient.
struct SavedValues {
  Size block_rows;
  std::vector<Value> grams;
  std::vector<std::vector<Value>> by_block;

  // The memory that they hold.
  [[nodiscard]] Size footprint() const {
    const auto of_block = [](Size bytes, const std::vector<Value>& values) {
      for (const Value& value : values) {
        bytes += static_cast<Size>(sizeof value) + value.footprint();
      }
      return bytes;
    };
    return std::accumulate(by_block.begin(), by_block.end(), of_block(0, grams), of_block);
  }
};

class Runner {
 public:
  Runner(const Call& call, const Job& job, const Threads& threads, Saved& saved)
      : call_(call),
        job_(job),
        plan_(call.plan),
        threads_(threads),
        rows_(static_cast<Size>(job.rows.size())),
        grams_(call, job, job.rows.data(), 1, Holes::kEverywhere, nullptr),
        saved_(static_cast<SavedValues*>(saved.values.get())),
        has_values_(saved_ != nullptr) {
    constexpr double kPieces = 128;
    constexpr double kLeastPieceWork = 512;
    pieces_ = plan_.cut(threads.count == 1 ? plan_.work
                                           : std::max(plan_.work / kPieces, kLeastPieceWork));
    if (call.goal != Goal::kRoots || !call.tickets.is_given() || rows_ < call.rows) {
      return;
    }
    const double bytes = row_bytes() * static_cast<double>(round_up(rows_, kRowStep) +
                                                           (call.is_unitary ? 0 : kRowStep));
    if (bytes * static_cast<double>(call.instances) <= kMostSavedBytes) {
      saved.values = std::make_shared<SavedValues>();
      saved_ = static_cast<SavedValues*>(saved.values.get());
    }
  }

  // False if a number left the range. `saved_bytes` is set if values are saved.
  bool run(Size& saved_bytes) {
    if (const Array& sums = call_.by_allowed; sums.is_given()) {
      sums.clear(sums.at(job_.instance), sums.size() / call_.instances);
    }
    if (has_values_) {
      grams_.values = std::move(saved_->grams);
    } else if (!call_.is_unitary) {
      Tasks tasks;
      const Size root = add_forward(tasks, grams_);
      if (call_.goal != Goal::kGradient && job_.rows[0] == 0) {
        tasks.order(root, add(tasks, [this] { write_log_norm(grams_); }));
      }
      tasks.run(threads_);
    }
    const Size size = has_values_ ? saved_->block_rows : block_rows();
    const Size wave = size * kBlocksForEachThread * threads_.count;
    for (Size first = 0; first < rows_ && !is_out_of_range_; first += wave) {
      run_wave(first, std::min(first + wave, rows_), size);
    }
    if (!call_.is_unitary && call_.goal == Goal::kGradient) {
      Tasks tasks;
      add_backward(tasks, grams_, add(tasks, [this] { seed_log_norm(grams_); }), {});
      tasks.run(threads_);
    }
    if (is_saving()) {
      saved_->block_rows = size;
      saved_->grams = std::move(grams_.values);
      saved_bytes = saved_->footprint();
    }
    return !is_out_of_range_;
  }

 private:
  // Every kind of CPU has 16 lanes, or a divisor. `Wide` has one, and is worth a thread for fewer.
  static constexpr Size kRowStep = SQUNITARY_BITS == 0 ? 4 : 16;
  static constexpr Size kBlocksForEachThread = 4;

  [[nodiscard]] bool walks() const {
    return call_.goal == Goal::kDraws || call_.goal == Goal::kClimb;
  }
  [[nodiscard]] bool is_saving() const { return saved_ != nullptr && !has_values_; }
  [[nodiscard]] bool keeps_values() const { return call_.goal != Goal::kRoots || is_saving(); }

  // At most, if all values are kept.
  [[nodiscard]] double row_bytes() const {
    double numbers = 0;
    for (const Node& node : plan_.nodes) {
      const auto width = static_cast<double>(node.width);
      const double vector = width * kLanesOf<Scalar> + 1;
      numbers += node.is_input() ? (call_.is_complete() ? 1 : vector)
                                 : vector + (call_.is_complete() ? 0 : width * width);
    }
    return numbers * sizeof(Real);
  }

  [[nodiscard]] Size block_rows() const {
    constexpr Size kMostRows = 256;
    constexpr double kMostBytes = 1 << 28;
    const Size most = !keeps_values() ? kMostRows
                                      : std::clamp(static_cast<Size>(kMostBytes / row_bytes()),
                                                   kRowStep, kMostRows);
    // A walk is one task. Otherwise the pieces may keep the threads busy by themselves.
    const double wanted = 2 * static_cast<double>(threads_.count) / plan_.parallelism(pieces_);
    const Size at_once =
        walks() ? threads_.count : std::min(static_cast<Size>(std::ceil(wanted)), threads_.count);
    return round_up(divide_up(rows_, round_up(divide_up(rows_, most), at_once)), kRowStep);
  }

  void run_wave(Size first, Size last, Size size) {
    const Holes holes = call_.is_complete() ? Holes::kNowhere : Holes::kByEvidence;
    std::deque<Block> blocks;
    Tasks tasks;
    std::vector<Size> earlier;
    for (Size row = first; row < last; row += size) {
      Block& block = blocks.emplace_back(call_, job_, &job_.rows[row], std::min(size, last - row),
                                         holes, call_.is_unitary ? nullptr : &grams_);
      block.starts_gradient = row == 0;
      if (has_values_) {
        block.values = std::move(saved_->by_block[row / size]);
      }
      const Size up = has_values_ ? kNone : add_forward(tasks, block);
      const Size turn = add(tasks, [this, &block] { at_root(block); });
      if (up != kNone) {
        tasks.order(up, turn);
      }
      if (call_.goal != Goal::kRoots && !walks()) {
        const std::vector<Size> own = add_backward(tasks, block, turn, earlier);
        earlier = call_.goal == Goal::kGradient ? own : earlier;
      }
    }
    tasks.run(threads_);
    for (auto block = blocks.begin(); is_saving() && block != blocks.end(); ++block) {
      saved_->by_block.push_back(std::move(block->values));
    }
  }

  void at_root(Block& block) const {
    if (call_.goal == Goal::kGradient) {
      seed_gradient(block);
      return;
    }
    if (call_.goal == Goal::kClimb) {
      Climber(block).climb();
      write_roots(block);
      block.values.clear();
      return;
    }
    write_roots(block);
    if (call_.goal == Goal::kDraws) {
      Sampler(block).walk();
      block.values.clear();
    } else if (call_.goal != Goal::kRoots) {
      for (Size row = 0; row < block.count; ++row) {
        seed_root(block, row, scalar(1));
      }
    }
  }

  // Gives the root's task.
  Size add_forward(Tasks& tasks, Block& block) {
    const bool is_done_with_all = !keeps_values() && block.holes != Holes::kEverywhere;
    const bool releases = is_done_with_all || block.holes == Holes::kNowhere;
    Size task = kNone;
    for (const Piece& piece : pieces_) {
      task = add(tasks, [&block, &piece, releases, is_done_with_all] {
        for (auto next = piece.nodes.begin(); next != piece.nodes.end() && !has_left_range();
             ++next) {
          look_ahead(block, next, piece.nodes.end(), false);
          forward(block, *next);
          if (releases) {
            release_operands(block, *next, !is_done_with_all);
          }
        }
      });
    }
    const Size first = task + 1 - static_cast<Size>(pieces_.size());
    for (Size own = first; own < task; ++own) {
      tasks.order(own, first + pieces_[own - first].parent);
    }
    return task;
  }

  // Gives each piece's task. It follows that piece's in `earlier`, so sums keep one order.
  std::vector<Size> add_backward(Tasks& tasks, Block& block, Size turn,
                                 const std::vector<Size>& earlier) {
    std::vector<Size> own(pieces_.size());
    for (std::size_t number = pieces_.size(); number-- > 0;) {
      const Piece& piece = pieces_[number];
      own[number] = add(tasks, [this, &block, &piece] {
        for (auto next = piece.nodes.rbegin(); next != piece.nodes.rend(); ++next) {
          look_ahead(block, next, piece.nodes.rend(), true);
          step_down(block, *next);
        }
      });
      tasks.order(piece.parent == kNone ? turn : own[piece.parent], own[number]);
      if (!earlier.empty()) {
        tasks.order(earlier[number], own[number]);
      }
    }
    return own;
  }

  // While a sum computes, fetch what the nodes up to the next sum will read.
  template <class Iterator>
  static void look_ahead(const Block& block, const Iterator& current, const Iterator& end,
                         bool is_backward) {
    if (block.node(*current).is_input()) {
      return;
    }
    Lookahead& lookahead = Lookahead::of_this_thread();
    lookahead.clear();
    const auto add_weight = [&](const Node& node) {
      constexpr Size kRowsThatReadAll = 32;  // of an input's weight, or nearly
      const bool is_read =
          !node.is_input() || block.count >= kRowsThatReadAll || block.holes == Holes::kEverywhere;
      if (is_read && node.stack != kNone && holds_scalars(block.call.stacks[node.stack])) {
        const Array& stack = block.call.stacks[node.stack];
        lookahead.add(stack.as<Scalar>() + block.position(stack, node), node.entries());
      }
    };
    const auto next =
        std::find_if(current + 1, end, [&](Size index) { return !block.node(index).is_input(); });
    if (next == end) {
      return;
    }
    for (const Size operand : block.node(*next).operands) {
      const Node& node = block.node(operand);
      if (node.is_input()) {
        add_weight(node);
      } else if (is_backward) {
        lookahead.add(block.values[operand].vectors.data(), block.tiles * node.width);
      }
    }
    add_weight(block.node(*next));
  }

  void step_down(Block& block, Size index) const {
    backward(block, index);
    const int* root_exponents = block.values[plan_.root()].exponents.data();
    if (block.node(index).is_input() && call_.goal == Goal::kSlopes) {
      write_slopes(block, index, root_exponents);
    } else if (block.node(index).is_input() && call_.goal == Goal::kEnvironments) {
      write_environments(block, index, root_exponents);
    } else if (block.node(index).stack != kNone && call_.goal == Goal::kChange) {
      write_change(block, index);
    }
    if (index != plan_.root()) {
      block.values[index] = Value();
    }
  }

  // A task that notes whether its numbers left the range. Once one has, the others do nothing.
  template <class Work>
  Size add(Tasks& tasks, Work work) {
    return tasks.add([this, work] {
      if (is_out_of_range_) {
        return;
      }
      if (!stays_in_range(work) && SQUNITARY_BITS != 0) {
        is_out_of_range_ = true;
      }
    });
  }

  const Call& call_;
  const Job& job_;
  const Plan& plan_;
  const Threads& threads_;
  Size rows_;
  Block grams_;
  SavedValues* saved_;  // being written or being read, or null
  bool has_values_;
  std::vector<Piece> pieces_;
  std::atomic<bool> is_out_of_range_ = false;
};

}  // namespace
}  // namespace squnitary
