"""Prints rules.md from the probes that `rankwise doctor --against virtual` runs."""

from rankwise.doctor.prediction import OUTCOME_WORDS
from rankwise.doctor.rules import TOPICS

INTRODUCTION = """\
# The virtual device's rules

To check these rules against your own GPUs, and to get a report of where they differ, run:

```console
$ rankwise doctor --against virtual
```

Each rule has a small program, its probe, and this page is generated from them. The third column says what the
probe does on CUDA and NCCL, according to the source beside it. Where it hangs or races there, the virtual
device gives a finding. [The measurements](measurements.md#on-a-real-gpu) say which have run on a real GPU.
[Devices](devices.md#checking-the-virtual-device-against-a-gpu) describes the command.

The files are torch's, except for NCCL's `nccl.h` and CUDA 13.0's `cuda_runtime_api.h`. Torch's headers,
tables and Python files were read in torch 2.13. Its wheels leave out the `.cpp` and `.cu` files and the
notes, so those were read at other revisions, some of them years older. The probes make their groups without
`device_id=`.
"""


def page() -> str:
    lines = [INTRODUCTION]
    for topic in TOPICS:
        lines += [f"## {topic.title}", "", "| Probe | Rule | The probe | Source |", "|---|---|---|---|"]
        for rule in topic.rules:
            lines.append(
                f"| `{rule.name}` | {rule.statement} | {OUTCOME_WORDS[rule.outcome]} | {rule.source} |"
            )
        lines.append("")
    return "\n".join(lines)


if __name__ == "__main__":
    print(page(), end="")
