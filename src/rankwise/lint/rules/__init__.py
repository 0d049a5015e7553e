"""The rules. Each takes a file's `Context` and yields `Flag`s."""

from rankwise.lint.rules import (
    amp,
    backends,
    cuda_calls,
    cuda_method,
    exact_comparison,
    fallbacks,
    gated_features,
    guard_helpers,
    hidden_tests,
    literals,
    mocks,
    slips,
    world_size,
    xfail,
)

PORTING_RULES = (
    literals.check,
    cuda_method.check,
    cuda_calls.check,
    amp.check,
    backends.check,
    guard_helpers.check,
    mocks.check,
)
"""These always run, because what one of them leaves unfixed decides whether another's guard may go."""

RULES_BY_CODE = {
    "cuda-gated-feature": gated_features.float32_autocast,
    "deprecated-api": slips.deprecated_names,
    "exact-comparison": exact_comparison.check,
    "hard-coded-backend": backends.gloo_on_accelerator,
    "hard-coded-world-size": world_size.check,
    "hidden-tests": hidden_tests.check,
    "lost-cpu-fallback": fallbacks.check,
    "untracked-xfail": xfail.check,
    "unused-device-context": slips.unused_contexts,
}
