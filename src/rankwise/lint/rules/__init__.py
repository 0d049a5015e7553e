"""The rules. Each takes a file's `Context` and yields `Site`s."""

from rankwise.lint.rules import (
    amp,
    backends,
    cuda_calls,
    cuda_method,
    cuda_tests,
    exact_comparison,
    fallbacks,
    hidden_tests,
    literals,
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
    cuda_tests.check,
)
"""These always run, because what one of them leaves unfixed decides whether another's guard may go."""

RULES_BY_CODE = {
    "deprecated-api": slips.deprecated_names,
    "exact-comparison": exact_comparison.check,
    "hard-coded-backend": backends.gloo_on_accelerator,
    "hard-coded-world-size": world_size.check,
    "hidden-tests": hidden_tests.check,
    "lost-cpu-fallback": fallbacks.check,
    "untracked-xfail": xfail.check,
    "unused-device-context": slips.unused_contexts,
}
