import pytest
import torch
from torch import Tensor

from pytest_vmapguard import check_inplacing
from pytest_vmapguard.audit import AuditError
from pytest_vmapguard.errors import InputError
from tests.audit.common import MATRIX, undecided

BOTH = ("compiled-values", "clones")


def add_one(row: Tensor) -> None:
    row.add_(1)


def add_one_to_both(first: Tensor, second: Tensor) -> None:
    first.add_(1)
    second.add_(1)


@pytest.fixture
def bump(define):
    return define.custom(add_one, mutates=("row",))


@pytest.fixture
def bump_both(define):
    return define.custom(add_one_to_both, mutates=("first", "second"))


def test_views_of_one_base_are_updated_in_place(bump_both):
    state = MATRIX.clone()
    assert check_inplacing(lambda x: bump_both(x[0], x[1]), (state,)).passed == BOTH
    assert torch.equal(state, MATRIX)


def test_clone_is_named_and_held_against_the_budget(bump):
    def change(x):
        old = x[0].clone()
        bump(x[0])
        return x[0] - old

    with pytest.raises(AuditError, match=r"audited::op\d+, argument row: 48 bytes, a base of shape \[3, 4\]"):
        check_inplacing(change, (MATRIX,), 47)
    # More often than Dynamo recompiles one function.
    for _ in range(9):
        assert check_inplacing(change, (MATRIX,), max_cloned_bytes=48).passed == BOTH


def test_lost_write(bump_both):
    with pytest.raises(AuditError, match=r"audited::op\d+ differs from eager:\s+x after the call has"):
        check_inplacing(lambda x: bump_both(x.detach()[0], x[1]), (MATRIX,), 1000)


def test_undeclared_write_is_dropped(define):
    op = define.custom(add_one)
    op.register_fake(lambda row: None)
    with pytest.raises(AuditError, match="x after the call"):
        check_inplacing(lambda x: op(x[0]) or torch.ones(2), (MATRIX,))


def test_clone_behind_a_graph_break_in_a_compiled_function(bump):
    @torch.compile
    def change(x):
        x = x * 2
        torch._dynamo.graph_break()
        old = x[0].clone()
        bump(x[0])
        return x[0] - old

    with pytest.raises(AuditError, match="48 bytes"):
        check_inplacing(change, (MATRIX,))


def test_arguments_keep_their_overlap(bump):
    def step(row, whole):
        bump(row)
        if not torch.compiler.is_compiling():
            changed.append(int((whole != MATRIX).sum()))

    changed, state = [], MATRIX.clone()
    assert "compiled-values" in check_inplacing(step, (state[1], state), 1000).passed
    assert changed == [4]


def test_input_that_requires_grad(bump):
    def step(weight, state):
        bump(state[0])
        return (weight * 2).sum()

    assert check_inplacing(step, (MATRIX.clone().requires_grad_(), MATRIX)).passed == BOTH


def test_module_with_a_cache(bump):
    class Cache(torch.nn.Linear):
        def forward(self, x):
            bump(self.rows[1])
            return super().forward(x) + self.rows

    module = Cache(4, 4)
    module.register_buffer("rows", torch.zeros(3, 4))
    assert check_inplacing(module, (MATRIX,)).passed == BOTH
    assert not module.rows.any()


def test_function_without_a_mutating_op_proves_nothing():
    assert "no mutating custom op" in undecided(check_inplacing(lambda x: x.add_(1), (MATRIX,)))["clones"]


def test_bad_input():
    with pytest.raises(InputError, match="number of bytes"):
        check_inplacing(torch.sin, (MATRIX,), -1)
    with pytest.raises(InputError, match="eager call raises"):
        check_inplacing(torch.linalg.det, (MATRIX,))
