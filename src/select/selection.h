// Scoring and top-k as one call: as many rows at a time as the scratch holds.
#pragma once

#include "core/arena.h"
#include "csakit/select.h"
#include "select/scores.h"
#include "select/topk.h"

namespace csakit {

struct Selection {
  ScoreParams scores;
  TopkParams topk;
  int batch_rows = 0;

  /// Takes the rest of the arena, as far as it helps.
  static Selection of(const Checker& check, const ScoreParams& scores, const Picks& picks, const Context& context,
                      Arena& arena);

  void run(const Context& context) const;
};

}  // namespace csakit
