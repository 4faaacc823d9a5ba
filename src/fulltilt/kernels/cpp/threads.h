// Helpers that stay awake between calls, since waking a thread takes as long as a small layer.
#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <new>
#include <thread>

#include "vectors.h"

// One thread waits here. It gives way to any other that wants its core, and soon sleeps.
class Signal {
 public:
  template <class Ready>
  void wait(Ready ready) {
    if (ready()) return;
    const auto until = std::chrono::steady_clock::now() + kAwake;
    do {
      for (int turn = 0; turn < kTurnsBeforeYielding; ++turn) {
        if (ready()) return;
        _mm_pause();
      }
      std::this_thread::yield();
    } while (std::chrono::steady_clock::now() < until);
    std::unique_lock<std::mutex> lock(mutex_);
    asleep_ = true;
    woken_.wait(lock, ready);
    asleep_ = false;
  }

  void wake() {
    if (!asleep_) return;
    std::lock_guard<std::mutex> lock(mutex_);
    woken_.notify_one();
  }

 private:
  static constexpr std::chrono::microseconds kAwake{300};
  static constexpr int kTurnsBeforeYielding = 128;
  std::atomic<bool> asleep_{false};
  std::mutex mutex_;
  std::condition_variable woken_;
};

class Team {
 public:
  // It is never destroyed, since its threads outlive the end of `main`.
  static Team& shared() {
    static Team* team = new Team;
    return *team;
  }

  // The most helpers that may work, whatever a call asks for.
  std::atomic<Size> limit{0};

  // The caller takes any slice that its helper has not begun, so a busy machine costs little.
  void run(Size slices, void (*work)(void*, Size), void* context) {
    const Size helped = std::min(slices - 1, limit.load());
    std::unique_lock<std::mutex> turn(in_use_, std::defer_lock);
    if (helped < 1 || !turn.try_lock()) {
      for (Size slice = 0; slice < slices; ++slice) work(context, slice);
      return;
    }
    while (Size(helpers_.size()) < helped) hire();
    work_ = work, context_ = context, rounding_ = _mm_getcsr();
    out_of_memory_ = false, unfinished_ = slices;
    for (Size i = 0; i < helped; ++i) helpers_[i].offered = true, helpers_[i].signal.wake();
    finish(0);
    for (Size slice = slices - 1; slice > 0; --slice)
      if (slice > helped || helpers_[slice - 1].offered.exchange(false)) finish(slice);
    finished_.wait([this] { return unfinished_ == 0; });
    if (out_of_memory_) throw std::bad_alloc();
  }

 private:
  struct alignas(64) Helper {
    std::atomic<bool> offered{false};
    Signal signal;
  };

  void hire() {
    Helper& helper = helpers_.emplace_back();
    std::thread([this, &helper, slice = Size(helpers_.size())] {
      for (;;) {
        helper.signal.wait([&] { return helper.offered.load(); });
        if (!helper.offered.exchange(false)) continue;
        // XLA flushes denormals to zero, and a result must not depend on who worked it out.
        _mm_setcsr(rounding_);
        finish(slice);
        finished_.wake();
      }
    }).detach();
  }

  void finish(Size slice) {
    try {
      work_(context_, slice);
    } catch (const std::bad_alloc&) {
      out_of_memory_ = true;
    }
    --unfinished_;
  }

  std::mutex in_use_;
  std::deque<Helper> helpers_;
  void (*work_)(void*, Size) = nullptr;
  void* context_ = nullptr;
  unsigned rounding_ = 0;
  std::atomic<bool> out_of_memory_{false};
  std::atomic<Size> unfinished_{0};
  Signal finished_;
};

template <class Work>
void in_slices(Size slices, Work work) {
  const auto call = [](void* context, Size slice) { (*static_cast<Work*>(context))(slice); };
  Team::shared().run(slices, call, &work);
}

struct Range {
  Size begin, end;
  Size size() const { return end - begin; }
};

// One of so many near-equal parts of 0 to `count`, which are cut at multiples of `step`.
inline Range part(Size index, Size parts, Size count, Size step = 1) {
  const Size steps = divided_up(count, step);
  return {std::min(count, steps * index / parts * step),
          std::min(count, steps * (index + 1) / parts * step)};
}

// For tasks that may be done in any order. A thread that is quicker takes more of them.
template <class Work>
void in_tasks(Size threads, Size tasks, Work work) {
  std::atomic<Size> next{threads};
  in_slices(std::min(threads, tasks), [&](Size task) {
    for (; task < tasks; task = next++) work(task);
  });
}
