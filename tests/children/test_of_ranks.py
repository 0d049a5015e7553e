"""The processes that a rank starts are watched, and sorted into the worlds that they form."""

import pytest

from rankwise.config.settings import Settings
from rankwise.session.device_choice import choose
from rankwise.session.drivers.conclusion import conclude
from rankwise.session.job import Job
from tests.children.programs import program
from tests.support import is_running, run_script


def run(source, **options):
    return run_script(program(source), ranks=1, **options)


def ranks_at(ran, mark):
    return sorted(at.rank for at in ran.findings[0].locations if at.source.endswith(mark))


def test_worlds_at_once_and_one_after_another_are_told_apart():
    ran = run("""
        def three(rank):
            dist.broadcast(torch.ones(5), 2)
            dist.barrier()
        assert join(start_world(agree) + start_world(three, size=3)) == 0
        assert join(start_world(agree)) == 0
    """)
    assert ran.codes == []


def test_a_finding_fails_the_job_though_the_program_takes_no_notice():
    ran = run("join(start_world(agree) + start_world(mix_dtypes))")
    assert ran.codes == ["dtype-mismatch"]
    assert ranks_at(ran, "# mixed") == [0, 1]


def test_a_deadlock_is_proved_and_ended():
    ran = run("sys.exit(join(start_world(both_receive)))")
    assert ran.codes == ["deadlock"]
    assert ranks_at(ran, "# stuck") == [0, 1]


def test_a_rank_is_signalled_by_its_pid_here_whatever_pid_it_tells():
    """As one in a container tells another. This one is beyond Linux's limit, so it is nobody's."""
    ran = run(
        """
        from rankwise.session import event_log
        hello = event_log.Hello
        event_log.Hello = lambda **told: hello(**{**told, "pid": 2**22 + 1})
        sys.exit(join(start_world(both_receive)))
    """,
        timeout=30,
    )
    assert ran.codes == ["deadlock"]
    assert ran.result.ranks[0].failures


def test_ignore_reaches_the_children():
    assert run("sys.exit(join(start_world(mix_dtypes)))", ignore=frozenset({"dtype-mismatch"})).codes == []


def test_a_second_world_on_the_same_store_has_other_members():
    ran = run("""
        store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
        def as_rank(function, rank, size, _):
            own = dist.TCPStore("127.0.0.1", store.port)
            dist.init_process_group("gloo", store=own, rank=rank, world_size=size)
            function(rank)
        assert join(start_world(agree)) == 0
        for key in store.list_keys():
            if "rankwise" not in key:
                store.delete_key(key)
        join(start_world(mix_dtypes))
    """)
    assert ran.codes == ["dtype-mismatch"]


@pytest.mark.parametrize(("peer", "codes"), [("agree", []), ("mix_dtypes", ["dtype-mismatch"])])
def test_a_lone_rank_may_join_the_peers_that_it_started(peer, codes):
    ran = run(f"""
        store = tempfile.mktemp(dir=os.path.dirname(__file__))
        worker = multiprocessing.get_context("fork").Process(target=as_rank, args=({peer}, 1, 2, store))
        worker.start()
        as_rank({peer}, 0, 2, store)
        worker.join()
    """)
    assert ran.codes == codes


def test_children_that_take_the_lone_ranks_variables_are_no_silent_pass():
    ran = run("""
        def as_rank(function, rank, size, store):
            dist.init_process_group("gloo")
            function(rank)
        assert join(start_world(agree)) == 0
    """)
    assert ran.codes == ["nothing-checked"]
    assert "rankwise exec" in ran.findings[0].hint


def test_a_child_may_make_a_world_of_one_by_itself():
    assert run("assert join(start_world(agree, size=1)) == 0").codes == []


FAILS = """
def fail(rank):
    if rank == 1:
        {}  # fault
    agree(rank)
"""


@pytest.mark.parametrize(
    ("fault", "code", "words"),
    [
        ("{}['key']", "rank-failed", "rank 1 failed: KeyError"),
        ("os._exit(3)", "rank-crashed", "rank 1 exited with status 3"),
        ("os.kill(os.getpid(), signal.SIGSEGV)", "rank-crashed", "rank 1 was killed by SIGSEGV"),
        ("os.kill(os.getpid(), signal.SIGKILL)", "rank-crashed", "rank 1 was killed by SIGKILL"),
    ],
)
def test_a_failed_child_leads_the_report_of_a_job_that_fails(fault, code, words):
    ran = run(FAILS.format(fault) + "assert join(start_world(fail)) == 0")
    assert ran.codes == [code, "rank-failed"]
    assert words in ran.findings[0].message
    assert ran.findings[0].locations[0].source.endswith("# fault")


def test_a_program_may_expect_its_child_to_fail():
    assert run(FAILS.format("1 / 0") + "assert join(start_world(fail)) != 0").codes == []


def test_a_child_that_leaves_early_is_a_missing_rank():
    assert run(FAILS.format("return") + "join(start_world(fail))").codes == ["missing-rank"]


def test_a_process_in_a_session_of_its_own_does_not_outlive_the_run():
    ran = run("print(subprocess.Popen(['sleep', '600'], start_new_session=True).pid)")
    assert not is_running(int(ran.stdout.split()[-1]))


def test_a_new_interpreter_with_its_own_environment_gets_the_device_and_its_checks():
    ran = run(
        """
        race = '''
        import torch
        x = torch.ones(4, device="virtual")
        with torch.virtual.stream(torch.virtual.Stream()):
            x.add_(1)
        '''
        own = {name: value for name, value in os.environ.items() if name != "RANKWISE_WATCH"}
        subprocess.run([sys.executable, "-c", race], env={**own, "PYTHONPATH": "/nowhere"})
        """,
        device="virtual",
    )
    assert ran.codes == ["stream-race"]


@pytest.mark.slow
def test_a_child_that_cannot_be_watched_is_named():
    ran = run("subprocess.run(['env', '-i', sys.executable, '-c', 'import torch, time; time.sleep(1)'])")
    assert [(finding.code, finding.severity) for finding in ran.findings] == [("unwatched", "warning")]
    assert "import torch, time" in ran.findings[0].message
    assert "RANKWISE_WATCH" in ran.findings[0].hint


def test_stacks_survive_a_program_that_restores_every_handler():
    ran = run(
        """
        for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}:
            if signal.getsignal(number) is not None:
                signal.signal(number, signal.getsignal(number))
        time.sleep(60)  # slow
        """,
        timeout=0.5,
    )
    assert (ran.codes, ran.sources) == (["timeout"], ["time.sleep(60)  # slow"])


@pytest.mark.slow
def test_a_block_that_ignores_a_code_covers_the_children_started_in_it():
    ran = run(
        """
        import rankwise

        def race():
            x = torch.ones(4, device="virtual")
            with torch.virtual.stream(torch.virtual.Stream()):
                x.add_(1)

        if sys.argv[1:] == ["child"]:
            race()
        elif __name__ == "__main__":
            with rankwise.ignore("stream-race"):
                worker = multiprocessing.get_context("spawn").Process(target=race)
                worker.start()
                subprocess.run([sys.executable, __file__, "child"], check=True)
            assert join([worker]) == 0
        """,
        device="virtual",
    )
    assert ran.codes == []


@pytest.mark.slow
def test_a_rank_and_its_one_child_are_not_expected_to_communicate():
    work = "import torch; torch.ones(2, device='virtual').sum()"
    ran = run(f"subprocess.run([sys.executable, '-c', {work!r}], check=True)", device="virtual")
    job = Job(None, choose("virtual", 1, Settings()).device, 1, is_device_named=True)
    verdict = conclude(job, ran.result)
    assert (verdict.checked.ranks, verdict.findings) == (2, [])
