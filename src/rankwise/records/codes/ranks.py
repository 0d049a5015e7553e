"""Codes for ranks that fail, die or take too long."""

from rankwise.records.codes.code import Code

PART = "Ranks"

CODES = (
    Code(
        "rank-failed",
        "A rank's code raised an exception, or a script exited with a status other than 0.",
        "Ranks that fail with the same kind of error at the same line share one finding. Errors that only "
        "say that a peer has gone are footnotes.",
        "Read the traceback. `--pdb` opens a debugger in the rank that failed, and `rankwise reproduce` "
        "tells whether the failure needs several ranks or this device.",
    ),
    Code(
        "rank-crashed",
        "A rank's process died, or a test's rank exited before the test had ended.",
        "The finding names the signal or the exit status, and shows the Python stack at that moment. "
        "A SIGKILL from outside leaves no stack, and most often means that the machine ran out of memory.",
        "For SIGSEGV and SIGABRT, read the rank's last output: native code prints its reason there.",
    ),
    Code(
        "timeout",
        "The ranks did not finish in time.",
        "The finding shows every unfinished rank's stack. It blames the ranks that are outside a "
        "communication call, since the others are most likely waiting for them.",
        "If the code is only slow, raise `timeout` in the marker or in `[tool.rankwise]`; 0 is no limit.",
    ),
    Code(
        "command-failed",
        "The command under `rankwise exec` failed, and no watched process raised an error or died.",
        "The cause lies outside PyTorch programs: in the launcher's arguments, for example, or in a shell "
        "script.",
        "Read the command's own output.",
    ),
    Code(
        "unwatched",
        "A process ran torch without the checks, or some ranks of a world were never heard from.",
        "A process is watched if Rankwise is installed for its interpreter and it inherits the variable "
        "`RANKWISE_WATCH`. Calls are matched only among the ranks that run beneath one command.",
        "Install Rankwise in that environment and pass the variable on. For ranks on several machines, use "
        "`rankwise exec --events` and then `rankwise triage`.",
    ),
    Code(
        "machine-lost",
        "One of the run's machines died, was cut off, or could not start its ranks.",
        "The machines exchange heartbeats. A closed connection is noticed at once, and silence after 10 s. "
        "Each side then ends its own ranks.",
        "Look at that machine's output and at the network between the two.",
    ),
    Code(
        "instrument-crashed",
        "One of Rankwise's own checkers raised an error, or missed a fault that was planted for it.",
        "The program ran on, but the faults that this checker looks for would not have been found, so the "
        "run fails. The usual cause is a version of torch that has changed something private. The finding "
        "names that version and the checks that are lost.",
        "Use a version of torch that Rankwise supports, and report the finding to its maintainers. If you "
        "ignore this code, the run can pass, and its closing line still names what was not checked.",
    ),
    Code(
        "nothing-checked",
        "Several ranks ran and never communicated, or never used the device that they were given.",
        "This is a warning. The run passed, but the checkers had nothing to look at. Most often a library "
        "has not recognised the device or the launcher, and each rank has run by itself on the CPU. "
        "In a run on `virtual-cuda,virtual-xpu`, a test without ranks gets it if it used only the first.",
        "If a library does not know the device `virtual`, use `virtual-cuda`. For code that is meant for the "
        "CPU, use `cpu`. Ignore the code for a test whose ranks are meant to work alone.",
    ),
)
