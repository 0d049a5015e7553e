// Communication in a dry run, where each rank runs without its peers.
//
// Whole numbers that one rank sends, broadcasts or scatters really arrive, because that is how shapes and
// Python objects travel. Every other call ends at once, as if each peer had brought what this rank did.
#pragma once

#include "work.h"

namespace rankwise {

// Marks what is known of the tensors that a call writes. False if there are no values to move.
bool settle_contents(c10d::OpType type, const Tensors& reads, const Tensors& writes, int members);

}  // namespace rankwise
