"""DeepSpeed, unchanged, under its own launcher."""

import json

from tests.support import run_command


def deepspeed(port):
    return ["deepspeed", "--hostfile", "none", "--master_addr", "127.0.0.1", "--master_port", port]


def test_zero(launch, jobs, port):
    script, names = jobs / "deepspeed_zero.py", ["zero1", "zero2", "zero3"]
    launched = launch(*deepspeed(port), script, *names)
    launched.check_errors(script, names)
    for name in names:
        launched.check_trained(name)
    assert launched.output.count("FusedAdam agrees with torch") == 2


def test_zero_is_compared_with_one_rank(jobs, environment, tmp_path):
    def compare(*arguments):
        options = ["--device", "virtual-cuda", "--json", "report.json"]
        ran = run_command("compare", *options, *arguments, cwd=tmp_path, env=environment, timeout=900)
        return ran, json.loads((tmp_path / "report.json").read_text())

    script = jobs / "deepspeed_compared.py"
    ran, report = compare("--save", "saved", script)
    assert (ran.returncode, report["steps"]) == (0, 6), ran.stderr
    assert set(report["not_compared"].values()) <= {"too noisy to tell"}, ran.stderr
    ran, report = compare("--reference", "saved", script, "fault")
    assert (ran.returncode, report["first"]["step"]) == (1, 5), ran.stderr
    assert report["first"]["name"].endswith("module.0.weight")
