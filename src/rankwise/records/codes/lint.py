"""The codes of `rankwise lint`."""

from rankwise.records.codes.code import Code

PART = "Lint"

CODES = (
    Code(
        "hard-coded-device",
        "The code names CUDA or XPU where any accelerator would do.",
        'A `"cuda"` device, `.cuda()` or a call into `torch.cuda` fails on every other accelerator, and a '
        "check for CUDA skips the code there without a word. It is a warning where the check protects code "
        "that really needs CUDA, such as a Triton kernel.",
        "Run `rankwise lint --fix`, and follow the hints of the findings that are left.",
    ),
    Code(
        "hard-coded-backend",
        "The code names NCCL or XCCL where the accelerator's own backend would do.",
        "Each accelerator has its own backend for collectives, and NCCL serves only CUDA. It is a warning "
        "where Gloo is given tensors on the accelerator, which works on CUDA alone.",
        "Use `torch.distributed.get_default_backend_for_device(device)`; `rankwise lint --fix` writes it.",
    ),
    Code(
        "hard-coded-world-size",
        "The number of ranks is written into the code.",
        "It fails on a machine with fewer devices, and leaves larger worlds untested on one with more.",
        "Take it from `torch.accelerator.device_count()` or the launcher, or mark the test "
        "`ranks(min=2, max=8)`.",
    ),
    Code(
        "cuda-gated-feature",
        "A feature that other accelerators have is switched on only for CUDA.",
        "Pinned memory, non-blocking copies, mixed precision or a fused optimizer depends on a check for "
        "CUDA. Elsewhere the code still runs, only more slowly, so nobody notices. A run on another "
        'accelerator also warns of `autocast("cuda")`, `GradScaler()`, `custom_fwd` for CUDA, autocast to '
        "float32 and the pinning in torch's checkpoint stager, which torch switches off there.",
        "Ask `torch.accelerator.is_available()`, or whether the device's type is not `cpu`. Give "
        "autocast and its helpers the device's type.",
    ),
    Code(
        "deprecated-api",
        "The code calls a device function that PyTorch has deprecated.",
        "`torch.cuda.amp`, the `cached` memory statistics and `torch.accelerator.set_device_idx` warn now, "
        "and will be removed.",
        "Run `rankwise lint --fix`.",
    ),
    Code(
        "hidden-tests",
        "A decorator turns a test class into a function, so its tests are never collected.",
        "A decorator such as `skip_if_lt_x_gpu` returns a wrapper function. Put on a class, it replaces the "
        "class, and the tests vanish on every machine without a skip or a failure.",
        "Decorate each method, or use `unittest.skipIf` or a pytest mark, which keep the class.",
    ),
    Code(
        "unused-device-context",
        "A context manager for a device, a stream or autocast is made and never entered.",
        "`torch.accelerator.device_index(rank)` on a line of its own selects nothing, so every rank goes on "
        "using device 0.",
        "Call `torch.accelerator.set_device_index(rank)`, or put the call in a `with` statement.",
    ),
    Code(
        "lost-cpu-fallback",
        "Generic code no longer works on a machine with no accelerator.",
        "`current_accelerator()` is None on a CPU build, and CUDA on a CUDA build even with no GPU. "
        "`get_device_module().is_available()` is true on a CPU build, and the memory functions of "
        "`torch.accelerator` raise there.",
        "Ask `torch.accelerator.is_available()` first, or pass `check_available=True` and handle None.",
    ),
    Code(
        "exact-comparison",
        "A test demands that two different modules give the same bits.",
        "Two implementations add in different orders, so whether they agree exactly depends on the device's "
        "kernels. A test that passes on CUDA can fail on another accelerator with nothing wrong.",
        "Use `torch.testing.assert_close`.",
    ),
    Code(
        "untracked-xfail",
        "An expected failure names no issue.",
        "With nothing to track it, the test stays switched off after its cause is forgotten.",
        "Put the issue's link or number in the reason or in a comment beside the mark, or use "
        "`known_failure(issue=..., match=...)`.",
    ),
    Code(
        "syntax-error",
        "A file could not be parsed, so it was not checked.",
        "It is not valid Python, is not in the encoding that it declares, or is nested too deeply.",
        "Correct the file, or list it under `exclude` in `[tool.rankwise.lint]`.",
    ),
    Code(
        "unreadable-file",
        "A file could not be read, checked or written.",
        "The message gives the cause, such as permissions or the limit of size. The file is unchanged.",
        "Remove the cause, or list the file under `exclude` in `[tool.rankwise.lint]`.",
    ),
)
