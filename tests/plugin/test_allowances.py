import pytest
import torch

from tests.helpers import CUDA

GUARD = ("-p", "vmapguard")


def test_marker_on_a_test_a_parameter_a_class_and_a_module(suite):
    suite.tests("""
        @pytest.mark.allow_fallback("aten::histc", reason="rare")
        def test_function(): slow()
        @pytest.mark.parametrize("n", [pytest.param(1, marks=pytest.mark.allow_fallback("aten::hist*")), 2])
        def test_parameter(n): slow()
        @pytest.mark.allow_fallback("aten::histc")
        class TestClass:
            @pytest.mark.allow_fallback("aten::lerp_")
            def test_both(self): slow(), other_slow()
        @pytest.fixture
        def lenient(request): request.applymarker(pytest.mark.allow_fallback)
        def test_marked_by_a_fixture(lenient): slow()
        def test_marked_by_itself(request): request.applymarker(pytest.mark.allow_fallback); slow()
    """)
    suite.tests("pytestmark = pytest.mark.allow_fallback\ndef test_module(): slow()", "test_module.py")
    result = suite.run(*GUARD)
    result.assert_outcomes(passed=6, failed=1)
    assert "FAILED test_it.py::test_parameter[2]" in result.text


def test_device_narrows_an_allowance_and_the_fixture_runs_on_each_device(suite):
    suite.tests("""
        @pytest.mark.allow_fallback("aten::take", device="meta")
        def test_take(vmap_device):
            index = torch.zeros(2, dtype=torch.long, device=vmap_device)
            vmap(torch.take, in_dims=(0, None))(X.to(vmap_device), index)
        @pytest.mark.parametrize("vmap_device", ["meta"])
        def test_own_devices(vmap_device): assert vmap_device == "meta"
    """)
    result = suite.run(*GUARD, "--vmapguard-devices=cpu,meta", "--vmapguard-report=r.json")
    result.assert_outcomes(passed=2, failed=1)
    assert [(row["test"], row["device"], row["allowed"]) for row in suite.json("r.json")["fallbacks"]] == [
        ("test_it.py::test_take[cpu]", "cpu", False),
        ("test_it.py::test_take[meta]", "meta", True),
    ]


@pytest.mark.parametrize("device", ["cpu", CUDA])
def test_default_devices_are_those_of_the_machine(suite, device):
    suite.tests(
        "def test_on(vmap_device): assert torch.ones(1, device=vmap_device).device.type == vmap_device"
    )
    # By its module, since a checkout that is not installed has no entry point.
    result = suite.run("-pno:vmapguard", "-ppytest_vmapguard.plugin", "-rp")
    result.assert_outcomes(passed=1 + torch.cuda.is_available())
    assert f"PASSED test_it.py::test_on[{device}]" in result.text


def test_allowances_in_the_config(suite):
    suite.tests("def test_slow(): slow()\ndef test_other(): other_slow()")
    suite.configure('allow = ["aten::histc", {op = "aten::lerp_", device = "cuda", reason = "GPU only"}]')
    result = suite.run(*GUARD)
    result.assert_outcomes(passed=1, failed=1)
    assert "FAILED test_it.py::test_other" in result.text


def test_fixture_lists_allows_and_traces(suite):
    suite.tests("""
        def test_allowed(vmap_guard):
            assert vmap_guard.fallbacks == []
            with vmap_guard.allow("aten::histc"):
                slow()
            assert [(f.op, f.allowed) for f in vmap_guard.fallbacks] == [("aten::histc", True)]
        def test_traced(vmap_guard):
            with vmap_guard.trace() as trace:
                fast(), slow()
            assert [kernel.op for kernel in trace.kernels] == ["aten::sin", "aten::histc"]
    """)
    result = suite.run()
    result.assert_outcomes(passed=1, failed=1)
    result.stdout.fnmatch_lines(
        ["Kernels under vmap:", "*fwd  cpu   aten::sin *4, 6*", "*aten::histc*a loop of 4"]
    )


def test_guard_inside_a_guarded_test(suite):
    suite.tests("""
        def test_allows():
            with guard(allow=["aten::histc"]): slow()
        @pytest.mark.allow_fallback
        def test_raises_whatever_the_marker():
            with pytest.raises(FallbackError), guard(): slow()
        def test_raises():
            with pytest.raises(FallbackError), guard(): slow()
    """)
    suite.run(*GUARD).assert_outcomes(passed=3)


UNUSED = """
pytestmark = pytest.mark.allow_fallback("aten::lerp_", "aten::take")
def test_needs_the_modules(): other_slow()
@pytest.mark.allow_fallback("aten::hisct")
def test_misspelt(): fast()
@pytest.mark.allow_fallback("aten::histc")
@pytest.mark.parametrize("work", [fast, slow])
def test_one_parameter_needs_it(work): work()
@pytest.mark.allow_fallback("aten::histc", device="xpu")
def test_other_device(): fast()
"""


def unused(result):
    after = result.text.partition("Unused allowances")[2].splitlines()[1:]
    return [line.strip() for line in after if line.startswith("  ")]


def test_unused_allowances_are_listed_and_strict_fails_on_them(suite):
    suite.tests(UNUSED)
    suite.configure('allow = ["aten::bincount", "aten::histc"]')
    lenient, strict = suite.run(*GUARD), suite.run(*GUARD, "--vmapguard-strict")
    assert (lenient.ret, strict.ret) == (0, 1)
    assert (
        unused(lenient)
        == unused(strict)
        == [
            'test_it.py: allow_fallback("aten::take")',
            'test_it.py::test_misspelt: allow_fallback("aten::hisct") names no known op. '
            "Did you mean 'aten::histc'?",
            '[tool.vmapguard]: allow = ["aten::bincount"]',
        ]
    )


@pytest.mark.parametrize(
    "args", [("-k", "fast"), ("test_it.py::test_one_parameter_needs_it[fast]",), ("test_second.py",)], ids=str
)
def test_partial_run_proves_no_shared_allowance_unused(suite, args):
    suite.tests(UNUSED)
    suite.tests("def test_second(): fast()", "test_second.py")
    suite.configure('allow = ["aten::bincount"]')
    result = suite.run("--vmapguard-strict", *args)
    assert (result.ret, unused(result)) == (0, [])


def test_allowance_of_a_test_that_did_not_finish_is_not_unused(suite):
    suite.tests("""
        @pytest.mark.allow_fallback
        def test_skipped(): pytest.skip()
        @pytest.mark.allow_fallback
        def test_broken(): raise KeyError
    """)
    suite.configure('allow = ["aten::take"]')
    assert unused(suite.run("--vmapguard-strict")) == []


def test_failure_suggests_the_op_that_a_misspelt_marker_meant(suite):
    suite.tests('@pytest.mark.allow_fallback("aten::hsitc")\ndef test_slow(): slow()')
    assert (
        "The allowance 'aten::hsitc' names no known op. Did you mean 'aten::histc'?" in suite.run(*GUARD).text
    )


@pytest.mark.parametrize(
    ("marker", "named"),
    [
        ('allow_fallback(["aten::histc"])', "['aten::histc'] is not an op name"),
        ('allow_fallback(op="aten::histc")', "unknown argument 'op'"),
        ('allow_fallback(device="gpu")', "device='gpu' is not a device type"),
        ("allow_fallback(reason=3)", "reason must be a string"),
        ("vmap_unsupported", "vmap_unsupported needs one reason"),
        ('vmap_unsupported("why", strict=False)', "unknown argument 'strict'"),
    ],
)
def test_bad_marker_is_a_usage_error_that_names_it(suite, marker, named):
    suite.tests(f"@pytest.mark.{marker}\ndef test_marked(): pass")
    result = suite.run(*GUARD)
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    assert "test_it.py::test_marked" in result.text
    assert named in result.text
