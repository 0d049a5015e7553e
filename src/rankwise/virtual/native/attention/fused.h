// CUDA's three fused attention operators, and the choice among them.
#pragma once

namespace rankwise {

void register_fused_attention();
void register_attention_choice();

}  // namespace rankwise
