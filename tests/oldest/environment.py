"""Makes the environment of `make test-oldest`: `python environment.py FOLDER`.

Each dependency is installed at its floor in pyproject.toml. All else, such as torch, is linked from the
environment that runs this.
"""

import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import tomlkit

# numpy 1.23.2 is the first of its series that has wheels for Python 3.11.
EXCEPTIONS = {"numpy": "1.23.2"}
# Subtests are a plugin before pytest 9. The others are what that plugin and the oldest libcst and rich need.
COMPANIONS = ["pytest-subtests==0.11.0", "attrs", "typing-inspect", "commonmark", "colorama"]


def floors():
    project = tomlkit.parse(Path(__file__).parents[2].joinpath("pyproject.toml").read_text())["project"]
    for requirement in project["dependencies"]:
        name, floor = requirement.split(">=")
        if name != "torch":
            yield f"{name}=={EXCEPTIONS.get(name, floor)}"


def name_without_version(path):
    return (path.name.partition("-")[0].lower(), path.suffix)


def main(folder):
    venv.create(folder, clear=True, symlinks=True)
    install = [sys.executable, "-m", "pip", "--python", folder / "bin/python", "install", "--quiet"]
    subprocess.run([*install, "--no-deps", "--no-compile", *floors(), *COMPANIONS], check=True)
    packages = Path(sysconfig.get_path("purelib", vars={"base": folder}))
    installed = {name_without_version(path) for path in packages.iterdir()}
    for path in Path(sysconfig.get_path("purelib")).iterdir():
        if name_without_version(path) not in installed:
            (packages / path.name).symlink_to(path)


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
