"""A comparison's plot, in a real browser."""

from pathlib import Path

from rankwise.records.gaps import Gap, Gaps
from rankwise.records.record_file import write_record
from rankwise.records.run import Environment, Outcome, Run
from tests.browser import open_page
from tests.triage.support import rankwise

NAME = "</title><script>alert(1)</script>"


def test_a_gap_beyond_the_noise_stands_out_and_is_named(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    points = (
        Gap(1, "init", "head.weight", 0.0, 2e-6, 1e-5),
        Gap(1, "forward", "head", 1e-7, 2e-6, 1e-5),
        Gap(2, "gradient", NAME, 1.0, 2e-6, 1e-5),
    )
    outcome = Outcome(test="train.py", status="failed", message="diverges", attachments=(Gaps(points),))
    write_record(Path("run.jsonl"), Run(environment=Environment(), outcomes=[outcome], exit_status=1))
    rankwise("report", "run.jsonl")
    with open_page(Path("rankwise-report.html")) as page:
        page.locator("#tests tr", has_text="train.py").get_by_role("link").click()
        heights = [dot.bounding_box()["y"] for dot in page.locator(".gaps circle").all()]
        limit = page.locator(".gaps .budget").bounding_box()["y"]
        assert heights[0] > heights[1] > limit > heights[2]
        assert (
            page.locator(".gaps .over title").text_content()
            == f"step 2, gradient of {NAME}: gap 1, noise 2e-06"
        )
        assert page.locator(".gaps text", has_text="step").all_text_contents() == ["step 1", "step 2"]
