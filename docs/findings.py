"""Prints findings.md from the text that `rankwise explain` shows."""

import textwrap

from rankwise.records.codes import codes_by_part


def page() -> str:
    blocks = [
        "# Finding codes",
        "`rankwise explain CODE` prints the same text. Codes never change their meaning.",
    ]
    for part, codes in codes_by_part().items():
        blocks.append(f"## {part}")
        for code in codes:
            blocks += [f"### `{code.name}`", f"{code.summary} {code.cause}", f"**What to do:** {code.remedy}"]
    wrapped = (textwrap.fill(block, 110, break_on_hyphens=False, break_long_words=False) for block in blocks)
    return "\n\n".join(wrapped) + "\n"


if __name__ == "__main__":
    print(page(), end="")
