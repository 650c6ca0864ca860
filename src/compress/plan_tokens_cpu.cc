// A few words for each record or request, on one thread.
#include "compress/plan_tokens.h"

namespace csakit {

template <>
void launch<kTarget>(const AddressParams& params, const Context& /*context*/) {
  for (int i = 0; i < params.count(); ++i) params.visit(i);
}

template <>
void launch<kTarget>(const PageParams& params, const Context& /*context*/) {
  for (int i = 0; i < params.count(); ++i) params.visit(i);
}

}  // namespace csakit
