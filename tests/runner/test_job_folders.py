"""The folders of jobs that follow each other do not pile up."""

from rankwise.session.supervisor.job_folders import JobFolders


def test_only_this_jobs_folder_and_the_next_are_kept(tmp_path):
    folders = JobFolders(tmp_path)
    for turn in range(4):
        folder = folders.next()
        folders.tidy(expects_more=True)
        assert [list(kept.iterdir()) for kept in tmp_path.iterdir()] == [[], []]
        if turn % 2:
            (folder / "result").touch()
    folders.next()
    folders.close()
    assert not list(tmp_path.iterdir())


def test_a_single_job_gets_a_single_folder(tmp_path):
    folders = JobFolders(tmp_path)
    folder = folders.next()
    folders.tidy(expects_more=False)
    assert list(tmp_path.iterdir()) == [folder]
