"""Programs that would take for ever to follow in full. The analysis ends, and finds what is in reach."""

import pytest

FAULT = "def fault(x):\n    return x.item()  # VG102\n"


def fan_out(depth, call):
    levels = "".join(f"def f{n}(x, k):\n    return {call.format(f=f'f{n + 1}')}\n" for n in range(depth))
    return f"{levels}def f{depth}(x, k):\n    return x.sin()\n"


def nested(header, depth):
    lines = [f"{' ' * level}{header}" for level in range(1, depth + 1)]
    return "\n".join(["def f0(x, k):", *lines, f"{' ' * (depth + 1)}x = x + 1", " return x\n"])


def body(*lines):
    return "def f0(x, k):\n" + "".join(f"    {line}\n" for line in lines)


HARD = {
    "calls that double": fan_out(40, "{f}(x, k) + {f}(x, k)"),
    "calls that double with new constants": fan_out(40, "{f}(x, 2 * k) + {f}(x, 2 * k + 1)"),
    "vmaps that double": fan_out(30, "x + torch.vmap({f})(x, k=k) + torch.vmap({f})(x, k=k)"),
    "endless recursion": body("return x + f0(x, k + 1) + f0(x, k + 2)"),
    "containers that hold themselves": body(
        "a = [x]", "a.append(a)", "return x + torch.stack(a if x.ndim else [a])"
    ),
    "containers that double": body(
        "a = [x]", *["a = [a, a] if x.ndim else [a, a]"] * 60, "return x + len(a)"
    ),
    "huge constants": body("return x * 9**9**9**9 * len([0] * 10**9) * len('a' * 10**9) * len(range(10**9))"),
}


@pytest.mark.parametrize("definitions", HARD.values(), ids=HARD)
def test_the_fault_after_the_hard_part_is_found(workspace, definitions):
    call = "def run(xs):\n    return torch.vmap(lambda x: fault(f0(x, 1)))(xs)\n"
    workspace.write({"lib.py": f"import torch\n{definitions}{FAULT}{call}"})

    assert workspace.found() == workspace.marked()


@pytest.mark.parametrize("header", ["for _ in range(5):", "while x.ndim:"])
def test_a_site_that_takes_too_much_work_is_listed_and_the_rest_is_linted(workspace, header):
    calls = "def a(xs):\n    torch.vmap(f0)(xs, k=1)\ndef b(xs):\n    torch.vmap(fault)(xs)\n"
    workspace.write({"lib.py": f"import torch\n{nested(header, 19)}{FAULT}{calls}"})

    output = workspace.lint("--show-coverage", "--output-format=concise").out

    assert "VG102" in output
    assert "not analysed: it takes more work than the analysis allows" in output
