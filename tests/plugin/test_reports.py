"""The JSON report, the hook, traces, JUnit XML and annotations, serial and with xdist."""

import json
import re
from xml.etree import ElementTree

import pytest

GUARD = ("-p", "vmapguard")
MIXED = """
ROWS = slow()
@pytest.mark.parametrize("n", range(3))
def test_slow(n): slow()
@pytest.mark.allow_fallback("aten::lerp_", "aten::take")
def test_allowed(): other_slow()
@pytest.mark.xdist_group("pinned")
def test_legacy(): legacy()
def test_unrelated(): pass
@pytest.mark.vmap_unsupported("item")
def test_refused(): vmap(lambda row: row.sum().item())(X)
"""
HOOK = """
import pathlib
def pytest_vmapguard_fallback(fallback):
    with pathlib.Path("hooked.txt").open("a") as file:
        print(fallback.test, fallback.op, file=file)
"""


def test_report_has_each_record_with_the_users_line(suite):
    suite.tests(MIXED)
    suite.run(*GUARD, "--vmapguard-report=out/r.json")
    report = suite.json("out/r.json")
    assert (report["version"], report["guarded_tests"], report["tests_in_vmap"]) == (1, 7, 6)
    keys = ("test", "op", "file", "line", "device", "allowed")
    assert [tuple(row[key] for key in keys) for row in report["fallbacks"] if not row["legacy"]] == [
        (None, "aten::histc", "test_it.py", 6, "cpu", False),
        ("test_it.py::test_allowed", "aten::lerp_.Scalar", "test_it.py", 8, "cpu", True),
        *[(f"test_it.py::test_slow[{n}]", "aten::histc", "test_it.py", 6, "cpu", False) for n in range(3)],
    ]
    assert len(report["timings"]) == 3


def test_xdist_gives_what_a_serial_run_gives(suite):
    suite.tests(MIXED)
    suite.write("conftest.py", HOOK)

    def outcome(run, *args):
        result = run(*GUARD, "--vmapguard-report=r.json", *args)
        hooked = sorted((suite.root / "hooked.txt").read_text().splitlines())
        (suite.root / "hooked.txt").unlink()
        notes = [
            line
            for line in result.outlines
            if re.search("entered vmap|allow_fallback.*take.\\)$|yet: ", line)
        ]
        return {**suite.json("r.json"), "timings": None}, hooked, notes, result.parseoutcomes()

    serial = outcome(suite.run)
    assert (len(serial[1]), len(serial[2])) == (6, 3)
    assert outcome(suite.spawn, "-n", "2", "--dist=loadgroup") == serial


def test_bad_marker_is_a_usage_error_under_xdist_too(suite):
    suite.write("test_it.py", "import pytest\n@pytest.mark.allow_fallback(3)\ndef test_marked(): pass")
    result = suite.spawn("-n", "1")
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    assert "3 is not an op name" in result.text
    assert "INTERNALERROR" not in result.text


def test_summary_groups_by_op_and_line(suite):
    suite.tests("""
        @pytest.mark.parametrize("n", range(3))
        def test_often(n): slow()
    """)
    result = suite.run("--vmapguard=warn")
    result.stdout.fnmatch_lines(
        ["* ms  aten::histc at test_it.py:6", "*forward, cpu, batch size 4, 3 calls, 3 tests"]
    )
    result.assert_outcomes(passed=3, warnings=0)


def test_trace_dir_has_a_file_for_each_test_and_moves_backward_lines(suite):
    suite.tests("""
        def windows(row):
            return row.unfold(0, 2, 1).sum(-1)
        def test_backward(): jacrev(windows)(X[0])
        def test_fast(): fast()
    """)
    result = suite.run(*GUARD, "--vmapguard-trace-dir=traces")
    result.stdout.fnmatch_lines(
        ["  at test_it.py:13 in windows", "*bwd  cpu   aten::unfold_backward*a loop of 5"]
    )
    backward, fast = (json.loads(path.read_text()) for path in sorted((suite.root / "traces").iterdir()))
    loop = backward["traceEvents"][-1]
    assert (loop["ph"], loop["cat"], loop["args"]["device"]) == ("X", "fallback", "cpu")
    assert loop["dur"] > 0
    assert [event["name"] for event in fast["traceEvents"] if event["ph"] == "X"] == ["aten::sin"]


ODD = [
    "<b>&\"'",
    "a/b\\c",
    "a:b,c%0A",
    "::error::x",
    "line\nbreak\x1b[31m",
    "é漢",
    "x" * 300,
    "CON",
    "Case",
    "case",
]


def test_odd_names_stay_text_in_every_format(suite, monkeypatch):
    monkeypatch.setenv("GITHUB_ACTIONS", "true")
    suite.tests(
        f"@pytest.mark.parametrize('name', {ODD!r})\ndef test_slow(name): slow()", "é, 50% & more/test_it.py"
    )
    result = suite.run(
        *GUARD, "--vmapguard-report=r.json", "--vmapguard-trace-dir=traces", "--junitxml=junit.xml"
    )
    result.assert_outcomes(failed=len(ODD))

    rows = suite.json("r.json")["fallbacks"]
    assert {row["file"] for row in rows} == {"é, 50% & more/test_it.py"}
    names = {path.name for path in (suite.root / "traces").iterdir()}
    assert len({name.lower() for name in names}) == len(ODD)
    assert all(re.fullmatch(r"[\w-]{1,120}\.json", name, re.ASCII) for name in names)
    assert {suite.json(f"traces/{name}")["otherData"]["test"] for name in names} == {
        row["test"] for row in rows
    }

    values = [found.get("value") for found in ElementTree.parse(suite.root / "junit.xml").iter("property")]
    assert values == ["aten::histc (forward, cpu, batch size 4, 1 call) at é, 50% & more/test_it.py:6"] * len(
        ODD
    )

    (command,) = [line for line in result.outlines if line.lstrip().startswith("::")]
    assert command.startswith(
        "::error file=é%2C 50%25 & more/test_it.py,line=6,title=vmap fallback%3A aten%3A%3Ahistc::"
    )


def test_annotations_are_warnings_in_warn_mode_and_junit_has_passing_tests(suite):
    suite.tests("def test_slow(): slow()\n@pytest.mark.allow_fallback\ndef test_allowed(): other_slow()")
    result = suite.run("--vmapguard=warn", "--vmapguard-annotations=always", "--junitxml=junit.xml")
    assert [line.partition(",")[0] for line in result.outlines if line.startswith("::")] == [
        "::warning file=test_it.py"
    ]
    properties = [
        found.get("value") for found in ElementTree.parse(suite.root / "junit.xml").iter("property")
    ]
    assert ["allowed by the marker" in value for value in properties] == [False, True]
    assert "::warning" not in suite.run("--vmapguard=warn").text
