// Kernels that Inductor has written. They take raw pointers, so generated code says what each one touches.
#pragma once

namespace rankwise {

void register_compiled_kernels();

}  // namespace rankwise
