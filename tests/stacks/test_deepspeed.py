"""DeepSpeed, unchanged, under its own launcher."""


def deepspeed(port):
    return ["deepspeed", "--hostfile", "none", "--master_addr", "127.0.0.1", "--master_port", port]


def test_zero(launch, jobs, port):
    script, names = jobs / "deepspeed_zero.py", ["zero1", "zero2", "zero3"]
    launched = launch(*deepspeed(port), script, *names)
    launched.check_errors(script, names)
    for name in names:
        launched.check_trained(name)
    assert launched.output.count("FusedAdam agrees with torch") == 2
