from tests.browser import open_page
from tests.memory.snapshots import MiB, python, training, write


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
