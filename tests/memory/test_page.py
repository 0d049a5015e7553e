from tests.browser import open_page
from tests.memory.snapshots import Allocator, MiB, python, training, write


def test_a_peak_leads_to_its_lines(memory_command, tmp_path):
    markup = "/jobs/<b>bold</b>&.py"
    allocator = training()
    allocator.alloc(MiB, python(30, markup))
    allocator.event("oom", size=900 * MiB, device_free=0, frames=python(31, markup))
    files = write(tmp_path / "rank0.pickle", allocator), write(tmp_path / "rank1.pickle", training(96 * MiB))
    memory_command(*files, "--html", tmp_path / "page.html")

    with open_page(tmp_path / "page.html") as page:
        device = page.locator(".device").first
        shown = device.locator(".moment:visible")
        assert "120.0 MiB at the peak" in shown.inner_text()
        assert "/jobs/train.py:10" in shown.inner_text()
        assert "/jobs/train.py:20" not in shown.inner_text()

        device.locator("a.peak:has(title:text('48.0 MiB'))").last.click()
        assert "/jobs/train.py:20" in shown.inner_text()
        assert "/jobs/train.py:10" not in shown.inner_text()
        shown.locator("summary").first.click()
        assert "in main" in shown.locator("pre").first.inner_text()

        assert device.locator("line.failure").count() == 1
        assert markup in page.locator(".finding").first.inner_text()
        assert "train.py:10" in page.locator("#comparison").inner_text()


def test_the_page_shows_source_text_and_short_paths(memory_command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.py").write_text(
        "def main():\n    logits = head(x) < 1\ndef other():\n    changed = 1\n"
    )
    (tmp_path / "notes.txt").write_text("def main():\n    private = 1\n")
    script = "/mnt/cluster/home/project/train.py"
    allocator = Allocator()
    allocator.alloc(
        4 * MiB, python(5, "/opt/env/lib/python3.12/site-packages/kit/ops.py") + python(2, script)
    )
    allocator.alloc(2 * MiB, python(4, script))
    allocator.alloc(MiB, python(2, str(tmp_path / "notes.txt")))
    memory_command(write(tmp_path / "a.pickle", allocator), "--html", tmp_path / "page.html")

    page = (tmp_path / "page.html").read_text()
    assert '>…/project/train.py:2</code> <code class="source">logits = head(x) &lt; 1</code>' in page
    assert ">kit/ops.py:5</code>" in page
    assert "changed = 1" not in page
    assert "private = 1" not in page
