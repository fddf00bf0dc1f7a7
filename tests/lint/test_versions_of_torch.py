"""Findings that depend on the version of torch."""

import pytest

WRITES = """
    import torch

    def f(x, index):
        y = x.clone()
        y[x > 0] = 0.0
        y[:, x[0] > 0] = 0.0
        y[x > 0] = x.mean()
        y[index] = 0.0
        return y

    torch.vmap(f)(torch.randn(3, 4, 4), torch.zeros(3, 2, dtype=torch.long))
"""


@pytest.mark.parametrize(
    ("version", "found"),
    [("2.14", ["a.py:6 VG103", "a.py:7 VG103", "a.py:8 VG103"]), ("2.15", ["a.py:8 VG103", "a.py:9 VG201"])],
)
def test_a_number_written_at_a_batched_mask_or_index(workspace, version, found):
    workspace.write({"a.py": WRITES})
    assert workspace.found(f"--torch-version={version}") == found


def test_the_legacy_vmaps_repair_removes_its_findings_alone(workspace):
    source = """
        import torch
        from pytest_vmapguard import batching

        x = torch.randn(4)
        with batching.repaired("legacy"):
            torch.autograd.functional.jacobian(torch.tanh, x, vectorize=True)
            torch.vmap(torch.histc)(x[None])  # VG201
        torch.autograd.functional.jacobian(torch.tanh, x, vectorize=True)  # VG202
    """
    workspace.write({"a.py": source})
    assert workspace.found() == workspace.marked()


@pytest.mark.parametrize("registrar", ["register_leading", "register_folded"])
def test_a_one_line_rule_is_a_rule(workspace, registrar):
    source = f"""
        import torch
        from pytest_vmapguard import batching

        @torch.library.custom_op("mine::a", mutates_args=())
        def a(x: torch.Tensor) -> torch.Tensor:
            return x.cumsum(-1)

        @torch.library.custom_op("mine::b", mutates_args=())
        def b(x: torch.Tensor) -> torch.Tensor:
            return x.cumsum(-1)

        batching.{registrar}(a, "x")
        torch.vmap(a)(torch.randn(3, 4))
        torch.vmap(batching.transformable(b))(torch.randn(3, 4))  # VG204
    """
    workspace.write({"a.py": source})
    assert workspace.found() == workspace.marked()
