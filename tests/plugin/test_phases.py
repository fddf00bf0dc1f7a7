"""When and how a test fails, beside pytest's other features."""

import sys

import pytest

GUARD = ("-p", "vmapguard")


def test_failure_says_where_why_and_what_to_write(suite):
    suite.tests("def test_slow():\n    slow(), slow(), other_slow()")
    result = suite.run(*GUARD)
    result.stdout.fnmatch_lines(
        [
            "vmap has no batching rule for aten::histc, aten::lerp_.Scalar, and ran a loop *",
            "aten::histc (forward, cpu, batch size 4, 2 calls)",
            "  at test_it.py:6 in histogram",
            "    | return torch.histc(row, bins=3)",
            "  vmap call: test_it.py:7 in slow",
            "  remedy: *",
            "aten::lerp_.Scalar (forward, cpu, batch size 4, 1 call)",
            '  @pytest.mark.allow_fallback("aten::histc", "aten::lerp_.Scalar", reason="...")',
            "1 of 1 guarded test entered vmap. Fallbacks at 2 places*",
            "FAILED test_it.py::test_slow - vmap has no batching rule for aten::histc*",
        ]
    )
    for noise in ("pluggy", "traceback entries", "performance drop", "warnings summary"):
        assert noise not in result.text.partition("FAILURES")[2]


def test_each_phase_fails_at_its_end(suite):
    suite.tests("""
        DONE = []
        @pytest.fixture
        def before(): slow(); DONE.append("setup")
        @pytest.fixture
        def after():
            yield
            slow(); DONE.append("teardown")
        def test_setup(before): pass
        def test_call(): slow(); DONE.append("call")
        def test_teardown(after): pass
        def test_all_ran_to_their_ends(): assert DONE == ["setup", "call", "teardown"]
    """)
    suite.run(*GUARD, "--vmapguard-report=r.json").assert_outcomes(passed=2, failed=1, errors=2)
    assert [
        (row["test"].partition("::test_")[2], row["phase"]) for row in suite.json("r.json")["fallbacks"]
    ] == [(phase, phase) for phase in ("call", "setup", "teardown")]


def test_own_failure_goes_first_and_the_fallback_follows(suite):
    suite.tests("""
        import unittest
        def test_own(): slow(); raise KeyError("mine")
        class TestCase(unittest.TestCase):
            def test_own(self): slow(); self.fail("mine too")
    """)
    result = suite.run(*GUARD, "--show-capture=no")
    result.stdout.fnmatch_lines(
        ["E*KeyError: 'mine'", "*the test also fell back*", "E*mine too", "*also fell back*"]
    )
    result.stdout.fnmatch_lines(["FAILED*KeyError: 'mine'", "FAILED*AssertionError: mine too"])


def test_skip_and_xfail_keep_their_meaning(suite):
    suite.tests("""
        def test_skips(): slow(); pytest.skip()
        @pytest.mark.xfail(strict=True)
        def test_fails_anyway(): slow(); assert False
        @pytest.mark.xfail(raises=FallbackError, strict=True)
        def test_expects_the_guard(): slow()
    """)
    result = suite.run(*GUARD, "--vmapguard-annotations=always")
    result.assert_outcomes(skipped=1, xfailed=2)
    assert ("::warning" in result.text, "::error" in result.text) == (True, False)


def test_warnings_as_errors_and_listeners(suite):
    suite.tests("""
        import warnings
        pytestmark = pytest.mark.allow_fallback
        def test_allowed(): slow()
        @pytest.mark.filterwarnings("error")
        def test_marked(): slow()
        def test_warns():
            with pytest.warns(UserWarning, match="performance drop"): slow()
        def test_recwarn(recwarn): slow(); assert len(recwarn) == 1
        def test_others_still_raise():
            with pytest.raises(UserWarning): warnings.warn("mine")
    """)
    suite.run(*GUARD, "-W", "error::UserWarning", "--vmapguard-report=r.json").assert_outcomes(
        passed=5, warnings=0
    )
    assert [row["calls"] for row in suite.json("r.json")["fallbacks"]] == [1] * 4


def test_hypothesis(suite):
    suite.tests("""
        from hypothesis import given, settings, strategies as st
        @settings(max_examples=5, deadline=None, database=None, derandomize=True)
        @given(st.integers())
        def test_slow(n): slow()
        @no_fallback
        @settings(max_examples=5, deadline=None, database=None, derandomize=True)
        @given(st.integers())
        def test_fast(n): fast()
    """)
    result = suite.run(*GUARD, plugins=["hypothesispytest"])
    result.assert_outcomes(passed=1, failed=1)
    assert "batch size 4, 5 calls" in result.text


def test_subtests_count_once(suite):
    suite.tests("""
        import unittest
        class TestCase(unittest.TestCase):
            def test_parts(self):
                for work in (fast, slow, slow):
                    with self.subTest(): work()
    """)
    assert suite.run(*GUARD, "--vmapguard-report=r.json").ret == 1
    assert [row["calls"] for row in suite.json("r.json")["fallbacks"]] == [2]


def test_doctests_and_other_items_are_guarded(suite):
    suite.write("test_doc.txt", ">>> import torch\n>>> _ = torch.vmap(torch.histc)(torch.ones(2, 3))\n")
    result = suite.run(*GUARD)
    result.assert_outcomes(failed=1)
    assert "aten::histc (forward" in result.text


def test_clean_run_says_how_many_tests_entered_vmap(suite):
    suite.tests("""
        from torch import vmap as by_name
        def test_fast(): by_name(torch.sin)(X)
        def test_jacobian(): jacrev(torch.sin)(X[0])
        def test_compiled(): torch.compile(vmap(lambda row: row.cos() + 17), backend="aot_eager")(X)
        def test_unrelated(): pass
    """)
    import torch

    entered = 3 if hasattr(torch._functorch, "predispatch") else 2
    assert f"{entered} of 4 guarded tests entered vmap. No fallback." in suite.run(*GUARD).text


@pytest.mark.skipif(sys.version_info < (3, 14), reason="context-aware warnings came with Python 3.14")
@pytest.mark.parametrize("flag", [0, 1])
def test_context_aware_warnings(suite, flag):
    suite.tests("""
        import warnings
        @pytest.mark.parametrize("n", range(20))
        def test_many(n): fast()
        def test_slow(): slow()
        def test_listener():
            with pytest.warns(UserWarning, match="performance drop"), guard(allow="*"): slow()
        @pytest.mark.filterwarnings("error")
        def test_filters_are_as_before():
            before = list(warnings.filters), list(warnings._get_filters())
            with guard(allow="*"): slow()
            assert (warnings.filters, warnings._get_filters()) == before
    """)
    result = suite.python(f"-Xcontext_aware_warnings={flag}", "-m", "pytest", *GUARD, "-pno:asyncio")
    result.assert_outcomes(passed=22, failed=1, warnings=0)
    assert "FAILED test_it.py::test_slow - vmap has no batching rule" in result.text
