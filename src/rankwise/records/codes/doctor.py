"""What `rankwise doctor` finds."""

from rankwise.records.codes.code import Code

PART = "Doctor"
CODES = (
    Code(
        "unsafe-feature",
        "A feature of this device or backend gives a wrong result, crashes or hangs, and raises no error.",
        "A backend that lacks a feature should refuse it. Some carry on: gloo, for one, treats a tensor with "
        "gaps as if it had none in several collectives. The machine is healthy, so this is a warning.",
        "Avoid the feature on this backend. A test that names it in `requires=` is skipped.",
    ),
    Code(
        "prediction-differs",
        "A real device does not do what the virtual device predicts.",
        "`rankwise doctor --against virtual` ran one rule's probe on both. The rules are taken from the "
        "sources of CUDA's and NCCL's backends, so another vendor or another release may differ.",
        "Paste the command's output into a bug report. Until then, do not rely on that rule for this device.",
    ),
    Code(
        "broken-backend",
        "The ranks cannot even sum a tensor, so no distributed test can pass on this device.",
        "The group was made, but a plain `all_reduce` failed. Look for a driver or a communication "
        "library that does not match torch, or too little shared memory in a container.",
        "Read the error in the table, and set the backend's debug variable, such as `NCCL_DEBUG=INFO`.",
    ),
)
