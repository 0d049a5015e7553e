"""A `ranks` test has its device in its node id only when a run names several devices."""

import re


def without_device(test: str, device: str) -> str:
    """The id that the test has in a run on this device alone."""
    name, _, parameters = test.partition("[")
    if not device or not parameters:
        return test
    rest = re.sub(rf"(?:^|-){re.escape(device)}(?=(?:-\d+ranks?)?\]$)", "", parameters)
    if rest == parameters:
        return test
    if parameters.startswith(device):
        rest = rest.removeprefix("-")
    return name if rest == "]" else f"{name}[{rest}"
