"""Random small programs under a random stack of transforms. The generator does not know which are faulty."""

import random
from dataclasses import dataclass
from string import Formatter

HEAD = """\
import math
import torch
import torch.nn.functional as F
from torch.func import grad, hessian, jacfwd, jacrev, vmap

class Holder:
    def __init__(self, value):
        self.value = value

def second(first, other=None, *more):
    return first if other is None else other

X, Y, Z, U, V = torch.rand(3, 4), torch.rand(3, 4), torch.rand(2, 4), torch.rand(4), torch.rand(4)

def f(x, y, flag=True):
"""

# By the kind of their value: v a vector of 4, s a scalar tensor, n a number, m a mask, i a scalar index.
HARMLESS = {
    "v": [
        *("{v} + {v}", "{v} * {s}", "{n} - {v}", "{v}.sin()", "F.softplus({v})", "{v}.softmax(0)", "U * 1"),
        *("torch.zeros(4)", "torch.ones_like({v})", "{v}.new_zeros(4)", "torch.ones(4).to({v})"),
        *("torch.where({m}, {v}, {v})", "torch.stack([{v}, {v}]).mean(0)", "torch.stack([{s}] * 4)"),
        *("Holder({v}).value", "second({v}, {v})", "second({v})", "dict(a={v}, b={v})['b']", "({v}, {v})[0]"),
        *("(lambda t: t * {s})({v})", "{v} if flag else {v}", "{v}.view(2, 2).T.flatten()", "{v}.detach()"),
        *(
            "sum(t for t in [{v}, {v}])",
            "{v}[{v}.argsort()]",
            "{v}.masked_fill({m}, 0.0)",
            "U.expand_as({v})",
        ),
    ],
    "s": ["{v}.sum()", "{v}[1]", "{v} @ {v}", "{v}.max(0).values", "{v}.norm()", "{s} * {n}", "list({v})[2]"],
    "n": ["len({v})", "{v}.shape[0] / 2", "{v}.dim() + {n}", "math.sqrt({v}.numel())", "max({n}, 1)"],
    "m": ["{v} > 0.5", "~{m}", "{m} & ({v} < {s})", "torch.isfinite({v})"],
    "i": ["{v}.argmax()", "{m}.sum() % 4"],
}
RISKY = {
    "v": [
        *("{v} if {s} > 0 else {v} * 1", "{v} + torch.randn(4)", "F.dropout({v}, 0.5)", "{v}.roll({i})"),
        *("{v}.clone().clamp_(0, 1)", "{v}.clone().add_({v})", "torch.histc({v}.detach(), 4)"),
        *("{v}.unfold(0, 1, 1).flatten()", "torch.tensor([{s}, {s}, 0.0, 1.0])", "{v}.data"),
    ],
    "s": ["{v}[{m}].sum()", "{v}[{i}]", "{v}[: {i}].sum()", "max({s}, {s} + 1)", "{v}.quantile(0.5)"],
    "n": ["{s}.item()", "float({s})", "math.tanh({s})", "len({v}.nonzero())", "{v}.tolist()[0]"],
    "m": ["torch.isclose({v}, {v})"],
    "i": ["torch.tensor([3, 2, 1, 0])[{i}]"],
}
STATEMENTS = [
    "{new} = {v}.clone()\n{new}[0] = {s}",
    "{new} = {v}.clone()\n{new} += {v}",
    "{new} = {v}.clone()\n{new}[{m}] = 0.0",
    "{new} = {v}\nfor _ in range(9):\n    {new} = {new} * 0.5 + {v}",
    "{new} = {v}\nif {new}.dim() == 2:\n    {new} = {v} * {s}.item()",
    "{new} = [{v}]\n{new}.append({v})\n{new} = {new}[-1]",
]
# The call, and the same without its vmaps, which a valid program survives.
STACKS = [
    ("vmap(f{r})(X, Y)", "f(U, V)"),
    ("vmap(f, (0, None){r})(X, V)", "f(U, V)"),
    ("vmap(f, (None, 0){r})(U, Y)", "f(U, V)"),
    ("vmap(vmap(f, (None, 0){r}), (0, None){r})(X, Z)", "f(U, V)"),
    ("vmap(grad(f), (None, 0){r})(U, Y)", "grad(f)(U, V)"),
    ("vmap(grad(f){r})(X, Y)", "grad(f)(U, V)"),
    ("vmap(jacrev(f), (0, None){r})(X, V)", "grad(f)(U, V)"),
    ("jacrev(f)(U, V)", "grad(f)(U, V)"),
    ("jacfwd(f{r})(U, V)", "torch.func.jvp(lambda u: f(u, V), (U,), (V,))"),
]
RANDOMNESS = ["", "", ", randomness='different'", ", randomness='same'"]


@dataclass(frozen=True)
class Program:
    source: str
    without_vmap: str


def generate(seed):
    rng = random.Random(seed)
    names = {"v": ["x", "y"], "s": [], "n": [], "m": [], "i": []}

    def fill(template, **fixed):
        parts = Formatter().parse(template)
        return "".join(
            text + (fixed.get(kind) or operand(kind) if kind else "") for text, kind, _, _ in parts
        )

    def operand(kind):
        return rng.choice(names[kind]) if names[kind] else f"({fill(HARMLESS[kind][0])})"

    lines = []
    for number in range(rng.randint(2, 7)):
        kind, roll = rng.choice("vvvvssnmi"), rng.random()
        name = f"{kind}{number}"
        if kind == "v" and roll < 0.25:
            lines += fill(rng.choice(STATEMENTS), new=name).splitlines()
        else:
            lines.append(f"{name} = {fill(rng.choice((RISKY if roll > 0.78 else HARMLESS)[kind]))}")
        names[kind].append(name)
    lines.append(f"return (x * {names['v'][-1]}).sum() + {operand('s')}")
    definition = HEAD + "".join(f"    {line}\n" for line in lines)
    call, plain = rng.choice(STACKS)
    return Program(f"{definition}\n{call.format(r=rng.choice(RANDOMNESS))}\n", f"{definition}\n{plain}\n")
