import pytest

from tests.plugin.test_baseline import FILE, GUARD, TORCH, TWO_SLOW, UPDATE, store

LIBRARY = """
    class Stats:
        def bins(self, x):
            return [x.histc() for _ in range(1)][0]
    def other(x):
        return x.histc(3)
    def windows(x):
        return x.unfold(0, 2, 1).sum(-1)
"""


def rows(suite):
    return [
        {key: row[key] for key in row if key not in ("torch", "device")}
        for row in suite.json(FILE)["entries"]
    ]


@pytest.fixture
def recorded(suite):
    suite.write("stats.py", LIBRARY)
    suite.tests("""
        import stats
        @pytest.mark.parametrize("n", [1, 2, 3])
        def test_bins(n): vmap(stats.Stats().bins)(X[:n])
        def test_windows(): jacrev(stats.windows)(X[0])
    """)
    suite.run(UPDATE).assert_outcomes(passed=4)
    return suite


def test_an_entry_is_a_function_or_an_autograd_node(recorded):
    assert recorded.json(FILE)["version"] == 2
    assert rows(recorded) == [
        {"node": "UnfoldBackward0", "op": "aten::unfold_backward"},
        {"file": "stats.py", "op": "aten::histc", "function": "Stats.bins"},
    ]


@pytest.mark.parametrize("options", [[], ["--vmapguard-trace"], ["-n", "1"]])
def test_other_tests_pass_and_another_place_fails(recorded, options):
    (recorded.root / "test_it.py").unlink()
    recorded.write("stats.py", "\n\n" + (recorded.root / "stats.py").read_text())
    source = """
        import stats
        def test_moved(): vmap(stats.Stats().bins)(X), jacrev(stats.windows)(X[1])
        def test_new_place(): vmap(stats.other)(X)
    """
    recorded.tests(source, "test_renamed.py")
    result = (recorded.spawn if "-n" in options else recorded.run)(*GUARD, *options)
    result.assert_outcomes(passed=1, failed=1)
    result.stdout.fnmatch_lines([f"It is not in {FILE}. To accept it there:", f"  pytest {UPDATE}"])
    assert "gone" not in result.text


def test_a_place_in_a_tests_own_body_follows_its_renaming_but_does_not_cover_a_copy(suite):
    def write(*names):
        body = "    def {}(self):\n        def f(x):\n            return x.histc()\n        vmap(f)(X)\n"
        suite.tests("class TestIt:\n" + "".join(map(body.format, names)))

    write("test_old")
    suite.run(UPDATE)
    write("test_old", "test_copy")
    suite.run(*GUARD).assert_outcomes(passed=1, failed=1)
    write("test_new")
    result = suite.run(*GUARD)
    assert (result.ret, "gone" in result.text) == (0, False)
    suite.run(UPDATE)
    assert [row["function"] for row in rows(suite)] == ["TestIt.test_new.<locals>.f"]


def test_a_backward_method_of_the_projects_is_a_place(suite):
    suite.tests("""
        class Odd(torch.autograd.Function):
            generate_vmap_rule = True
            forward = staticmethod(lambda x: x * 2)
            setup_context = staticmethod(lambda ctx, inputs, output: None)
            @staticmethod
            def backward(ctx, g):
                return g.histc(6)
        def test_it(): jacrev(Odd.apply)(X[0])
    """)
    suite.run(UPDATE).assert_outcomes(passed=1)
    assert rows(suite) == [{"file": "test_it.py", "op": "aten::histc", "function": "Odd.backward"}]


def test_a_place_goes_only_when_no_test_can_need_it(recorded):
    recorded.tests("def test_a(): fast()\ndef test_b(): pytest.skip()")
    assert "Kept 2 entries that this run did not see" in recorded.run(UPDATE).text
    recorded.write("stats.py", LIBRARY.replace("bins", "counts"))
    assert "0 added, 1 removed" in recorded.run(UPDATE).text
    recorded.tests("def test_a(): fast()")
    recorded.tests("def test_b(): fast()", "test_more.py")
    assert "0 added, 0 removed" in recorded.run(UPDATE, "test_more.py").text
    recorded.run(*GUARD).stdout.fnmatch_lines(
        ["1 entry of * gone*", "  UnfoldBackward0: aten::unfold_backward on cpu"]
    )
    assert "0 added, 1 removed" in recorded.run(UPDATE).text


def test_version_1_keeps_its_meaning_and_migrates_without_loss(suite):
    suite.tests(TWO_SLOW + "def test_c(): slow()\ndef test_elsewhere(): pytest.skip()")
    store(
        suite,
        {"test": "test_it.py::test_a", "torch": ["1.13", TORCH]},
        {"test": "test_it.py::test_elsewhere", "op": "aten::isin", "torch": [TORCH]},
        versions=["1.13", TORCH],
    )
    suite.run(*GUARD).assert_outcomes(passed=1, failed=2, skipped=1)
    original = (suite.root / FILE).read_text()
    suite.run(UPDATE, "-k", "test_c")
    assert (suite.json(FILE)["version"], len(rows(suite))) == (1, 3)
    suite.write(FILE, original)
    assert "Entries by place now stand for 1 entry by test" in suite.run(UPDATE).text
    assert [(row.get("test"), row["function"], row["torch"]) for row in suite.json(FILE)["entries"]] == [
        (None, "histogram", [TORCH]),
        (None, "other_slow", [TORCH]),
        ("test_it.py::test_a", "histogram", ["1.13"]),
        ("test_it.py::test_elsewhere", "histogram", [TORCH]),
    ]
    suite.run(*GUARD).assert_outcomes(passed=3, skipped=1)


def test_the_setting_goes_back_to_entries_by_test(recorded):
    recorded.configure('baseline-by = "test"')
    recorded.run(*GUARD).assert_outcomes(passed=4)
    recorded.run(UPDATE)
    assert (recorded.json(FILE)["version"], len(rows(recorded))) == (1, 4)
