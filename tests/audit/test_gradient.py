import pytest
import torch
from torch.autograd.function import once_differentiable

from tests.audit.common import (
    BINARY,
    INTEGERS,
    MATRIX,
    ROW,
    UNARY,
    audit,
    batch_first,
    by_loop,
    faults,
    undecided,
)

ONLY_GRADIENT = ("batching-rule", "vmap-values", "missing-tag", "layout", "mutation")


def tracked(tensor):
    return tensor.clone().requires_grad_()


@pytest.fixture
def differentiated(define):
    """An op of one tensor with these formulas for `backward(x, grad)` and `jvp(x, tangent)`."""

    def build(forward, backward, jvp=None, wrap=lambda method: method):
        class Function(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                ctx.save_for_backward(x)
                ctx.save_for_forward(x)
                return forward(x)

            @staticmethod
            @wrap
            def backward(ctx, grad):
                return backward(*ctx.saved_tensors, grad)

            @staticmethod
            def jvp(ctx, tangent):
                return (jvp or backward)(*ctx.saved_tensors, tangent)

        return define(Function.apply, schema=UNARY, key="CompositeImplicitAutograd")

    return build


def cube(x):
    return x**3


def cube_slope(x, grad):
    return 3 * x**2 * grad


def float32_only(x):
    assert x.dtype == torch.float32
    return x.sin()


SOUND = {
    "float64": (torch.tanh, MATRIX.double()),
    "half": (torch.tanh, MATRIX.half()),
    "kink at the sample": (torch.relu, INTEGERS.float() - 3),
    "kink in the derivative": (lambda x: x * x.abs(), INTEGERS.float() - 3),
    "jumps": (lambda x: x.floor() + x, INTEGERS.float()),
    "ties": (lambda x: x.amax(-1), MATRIX.round()),
    "edge of the domain": (torch.sqrt, INTEGERS.float()),
    "nan": (torch.sin, MATRIX.where(MATRIX > 0, torch.nan)),
    "complex": (lambda x: x * x.conj() + x.exp(), torch.complex(ROW, ROW.flip(0))),
    "symmetric": (torch.linalg.cholesky, MATRIX @ MATRIX.T),
    "computes in float32": (lambda x: x.float().sigmoid().to(x.dtype), MATRIX.double()),
    "takes only float32": (float32_only, MATRIX),
    "steep": (lambda x: (300 * x).sin(), MATRIX),
    "large values": (torch.log, ROW * 1e8),
    "many elements": (lambda x: x.softmax(0), torch.linspace(-3, 3, 500)),
}


@pytest.mark.parametrize("case", SOUND)
def test_sound_derivatives_pass(define, case):
    kernel, sample = SOUND[case]
    report = audit(
        define(kernel, schema=UNARY, key="CompositeImplicitAutograd"), tracked(sample), skip=ONLY_GRADIENT
    )
    assert not report, report
    assert "gradient" in report.passed, report


WRONG = {
    "half a percent": ((lambda x, g: 1.005 * cube_slope(x, g), cube_slope), "first derivative gives"),
    "only below -2": ((lambda x, g: cube_slope(x.clamp(min=-2), g), cube_slope), "first derivative gives"),
    "ignores the cotangent": ((lambda x, g: 3 * x**2, cube_slope), "first derivative gives"),
    "nan": ((lambda x, g: cube_slope(x.sqrt() ** 2, g), cube_slope), "gives nan"),
    "zeros": ((lambda x, g: g * 0, cube_slope), "first derivative is silently zero"),
    "none": ((lambda x, g: None, cube_slope), "first derivative is silently zero"),
    "shape": ((lambda x, g: g[0], cube_slope), "backward raises"),
    "detached": ((lambda x, g: cube_slope(x.detach(), g), cube_slope), "second derivative is silently zero"),
    "half detached": ((lambda x, g: 3 * x * x.detach() * g, cube_slope), "second derivative gives"),
    "detached cotangent": ((lambda x, g: cube_slope(x, g.detach()), cube_slope), "incoming gradient"),
    "jvp": ((cube_slope, lambda x, t: 2 * x**2 * t), "forward mode (jvp, jacfwd, hessian) gives"),
}


@pytest.mark.parametrize("case", WRONG)
def test_wrong_derivative(differentiated, case):
    formulas, words = WRONG[case]
    (finding,) = audit(differentiated(cube, *formulas), tracked(MATRIX), skip=ONLY_GRADIENT)
    assert finding.check == "gradient"
    assert words in finding.message


def test_formula_that_is_right_only_at_the_sample(differentiated):
    op = differentiated(cube, lambda x, g: 3 * x * g)
    assert "first derivative" in audit(op, tracked(torch.ones(3)), skip=ONLY_GRADIENT)[0].message


def test_missing_conjugate(differentiated):
    sample = tracked(torch.complex(ROW, ROW.flip(0)))
    assert faults(differentiated(cube, cube_slope), sample, skip=ONLY_GRADIENT) == {"gradient"}


def test_wrong_formula_in_float32(differentiated):
    op = differentiated(float32_only, lambda x, g: -g * x.cos())
    assert faults(op, tracked(MATRIX), skip=ONLY_GRADIENT) == {"gradient"}


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_kernel_that_rounds_inside_is_not_blamed(define, dtype):
    op = define(lambda x: x.to(dtype).tanh().to(x.dtype), schema=UNARY, key="CompositeImplicitAutograd")
    assert faults(op, tracked(MATRIX), skip=ONLY_GRADIENT) == set()


def test_straight_through_estimator_disagrees(differentiated):
    assert faults(differentiated(torch.round, lambda x, g: g), tracked(MATRIX), skip=ONLY_GRADIENT) == {
        "gradient"
    }


def test_kernel_that_reads_any_memory_as_float32(differentiated):
    def raw_cube(x):
        return x.view(torch.float32).flatten()[: x.numel()].view(x.shape).to(x.dtype) ** 3

    assert "gradient" in audit(differentiated(raw_cube, cube_slope), tracked(ROW), skip=ONLY_GRADIENT).passed


def test_once_differentiable_is_undecided(differentiated):
    report = audit(
        differentiated(cube, cube_slope, wrap=once_differentiable), tracked(MATRIX), skip=ONLY_GRADIENT
    )
    assert not report
    assert "second derivative is not available" in undecided(report)["gradient"]


def test_gradient_dropped_for_one_input(define):
    op = define(lambda x, y: x * y.detach(), schema=BINARY, key="CompositeImplicitAutograd")
    assert "y[0]" in audit(op, tracked(MATRIX), tracked(ROW), skip=ONLY_GRADIENT)[0].message
    assert "gradient" in audit(op, tracked(MATRIX), ROW, skip=ONLY_GRADIENT).passed


def test_kernel_outside_autograd_gives_silent_zeros(define):
    op = define(lambda x: torch.from_numpy(x.detach().numpy().cumsum(-1)), by_loop, schema=UNARY)
    (finding,) = audit(op, tracked(MATRIX))
    assert "first derivative is silently zero" in finding.message


def running_total(x: torch.Tensor) -> torch.Tensor:
    return x.cumsum(-1)


def with_backward(op):
    op.register_autograd(lambda ctx, grad: grad.flip(-1).cumsum(-1).flip(-1))
    return op


def test_custom_op_without_a_formula_is_undecided(define):
    report = audit(define.custom(running_total, batch_first), tracked(MATRIX))
    assert not report
    assert "no autograd formula" in undecided(report)["gradient"]


def test_custom_op_drops_tangents(define):
    op = with_backward(define.custom(running_total, batch_first))
    assert not torch.func.jvp(op, (MATRIX,), (MATRIX,))[1].any()
    (finding,) = audit(op, tracked(MATRIX))
    assert "forward mode (jvp, jacfwd, hessian) is silently zero" in finding.message
    assert "gradient" in audit(op, tracked(MATRIX), forward_mode=False).passed


def test_rule_that_cuts_the_graph(define):
    op = with_backward(define.custom(running_total, lambda op, dims, x: batch_first(op, dims, x.detach())))
    (finding,) = audit(op, tracked(MATRIX), forward_mode=False)
    assert finding.check == "vmap-values"
    assert "backward() through vmap" in finding.message


def test_kernel_for_half_precision_only_says_why_it_is_undecided(define):
    op = define(lambda x: x @ MATRIX.T.half(), schema=UNARY, key="CompositeImplicitAutograd")
    report = audit(op, ROW.half().requires_grad_(), skip=ONLY_GRADIENT)
    assert "does not work in float32" in undecided(report)["gradient"]
