"""Prints the requirements of `make test-oldest`: each dependency at the floor that pyproject.toml gives."""

from pathlib import Path

import tomlkit

# numpy 1.23.2 is the first of its series that has wheels for Python 3.11.
EXCEPTIONS = {"numpy": "1.23.2"}
# Subtests are a plugin before pytest 9. The other two are what the oldest libcst and rich need.
COMPANIONS = ["pytest-subtests==0.13.1", "typing-inspect", "commonmark", "colorama", "attrs"]

project = tomlkit.parse(Path(__file__).parents[2].joinpath("pyproject.toml").read_text())["project"]
for requirement in project["dependencies"]:
    name, floor = requirement.split(">=")
    if name != "torch":
        print(f"{name}=={EXCEPTIONS.get(name, floor)}")
print(*COMPANIONS)
