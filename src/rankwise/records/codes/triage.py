"""Codes for known failures, triage and verification."""

from rankwise.records.codes.code import Code

PART = "Triage"

CODES = (
    Code(
        "new-failure",
        "A failure is not known, not flaky, not on the base and not the infrastructure's.",
        "A known failure covers a test only while it fails with the error in `match`, on the listed devices "
        "and versions of torch, and until it expires.",
        "Fix it, or file an issue (`rankwise triage --issues DIR` drafts one) and run `rankwise known add`.",
    ),
    Code(
        "infrastructure",
        "The machine, the network or the CI service failed.",
        "The job says nothing about the tests that it did not run. This is a warning, or with "
        "`rankwise triage --strict` an error.",
        "Run the job again.",
    ),
    Code(
        "collection-error",
        "A test file could not be imported or collected.",
        "None of its tests ran, so neither a known failure nor the base can excuse it.",
        "Fix the error, or skip the file with `pytest.importorskip` where a package is optional.",
    ),
    Code(
        "no-tests",
        "A run had no tests, or every test was skipped.",
        "A wrong path, a filter that selects nothing, or a missing device gives a run without failures.",
        "Check the job's command and its device.",
    ),
    Code(
        "incomplete-run",
        "A run was cut off, or its file does not show all the failures that it counts.",
        "The process was killed or interrupted, `-x` or `pytest.exit` left tests out, or the log is a part.",
        "Run the job to its end, and triage the whole log, the JUnit file or the run record.",
    ),
    Code(
        "failed-outside-tests",
        "pytest failed for a reason that belongs to no test.",
        "A coverage threshold, a time limit for the session, a hook, or a reused rank that crashed as it "
        "exited. Neither a known failure nor the base can excuse it.",
        "Read the end of pytest's output.",
    ),
    Code(
        "vanished-tests",
        "Tests that ran on the base are missing or skipped.",
        "A test that no longer runs cannot fail. With logs that do not name passing tests, only the "
        "numbers are compared.",
        "Give all shards of the run. If tests were renamed or removed on purpose, give `--allow-vanished`.",
    ),
    Code(
        "unexpected-pass",
        "A test that is listed as a known failure passed.",
        "An entry that outlives its fault would excuse the fault's return. pytest fails the test; "
        "`rankwise triage` warns.",
        "Drop the marker, or run `rankwise known prune`. If the test fails only sometimes, set `flaky`.",
    ),
    Code(
        "expired-known-failure",
        "A known failure is past its `expires` date.",
        "It no longer excuses its tests, so they fail as new.",
        "Fix the fault or move the date. `rankwise known prune --expired` drops such entries.",
    ),
    Code(
        "unmatched-known-failure",
        "A name in `known-failures.toml` matches no test.",
        "The test was renamed or removed, or the name has a mistake in it.",
        "Correct the name, or run `rankwise known prune --unmatched` on the results of the whole suite.",
    ),
    Code(
        "reproduced",
        "`rankwise reproduce` made the test fail.",
        "The message says how often, at which world sizes and on which devices.",
        "Debug it in the smallest setting that still fails.",
    ),
    Code(
        "not-verified",
        "`rankwise verify` could not confirm a fix.",
        "The tests still fail, did not fail before the change, are now skipped, expected to fail, gone "
        "or checked less, or others have begun to fail.",
        "Read the before-and-after table. A fix makes a failing test pass and hides none.",
    ),
)
