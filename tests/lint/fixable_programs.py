"""Small random programs with a fault that has a fix, amid what could make that fix wrong.

Each defines `f(x, w, n)`: `x` is a 3 by 3 matrix, `w` a row, and `n` an integer.
"""

from textwrap import indent

HEAD = """\
import torch
import torch.nn.functional as F

LIMIT = 0.75

def keep(seen, value):
    seen.append(value)

def same(value):
    return value

def twice(value):
    return 2 * value

def wrap(value):
    value %= 3
    return value
"""
BOX = """
class Box:
    def __init__(self, value=None):
        self.value = value
    def relu(self, value):
        return value
"""

NEW = ["x * 2", "x.clone()", "x + x.t()", "torch.cat([x])", "-x", "x.sin()", "x.t() * 2", "F.relu(x)"]
SHARED = [
    "base", "base.contiguous()", "base.to(base.dtype)", "base.view(3, 3)", "base[:]", "same(base)", "+base",
    "base.detach()", "F.relu(base, True)", "F.dropout(base, 0.5, False)", "Box().relu(base)", "base.add_(1)",
    "torch.einsum('ij->ij', base)", "base if len(x) else x * 2", "torch.as_tensor(base)", "x", "base.real",
]  # fmt: skip
# Each leaves `other()` to read what it kept.
KEEPERS = [
    "z = y\nother = lambda: z",
    "z = y[1:]\nother = lambda: z",
    "z = y.t()\nother = lambda: z",
    "z = y.detach()\nother = lambda: z",
    "z = y.reshape(-1)\nother = lambda: z",
    "z = y[[0, 1]]\nother = lambda: z",
    "z = y.add_(1)\nother = lambda: z",
    "z = y * 3\nother = lambda: z",
    "z = y.sum(0) + y[0] * y.shape[0]\nother = lambda: z",
    "z, _ = y, 1\nother = lambda: z",
    "z, _, _ = y\nother = lambda: z",
    "z = same(y)\nother = lambda: z",
    "(z := y)\nother = lambda: z",
    "z = []\nkeep(z, y)\nother = lambda: z[0]",
    "z = []\nz += y\nother = lambda: z[0]",
    "z = [y] * 2\nother = lambda: z[1]",
    "z = set()\nz.add(y)\nother = lambda: next(iter(z))",
    "z = {}\nz['y'] = y\nother = lambda: z['y']",
    "z = Box(y)\nother = lambda: z.value",
    "z = Box()\nz.value = y\nother = lambda: z.value",
    "z = [row for row in y]\nother = lambda: z[1]",
    "for z in y:\n    pass\nother = lambda: z",
    "other = lambda kept=y: kept",
    "other = y.clone",
    "def leak():\n    return y\nz = leak()\nother = lambda: z",
    "z = locals()['y']\nother = lambda: z",
]
TARGETS = [
    "y[1:]", "y[0]", "y[:, :]", "y[[0, 2]]", "y[torch.tensor([0, 1])]", "y[n % 3]", "y[:, [1, 0, 2]]",
    "y.t()", "y.detach()", "y.mul_(2)", "(y * 2)", "y.clone()", "same(y)", "[y][0]",
]  # fmt: skip
OPERANDS = ["2", "0.75", "LIMIT", "w.abs() + 1", "w[0].abs() + 1", "(w.abs() + 1).double()", "n + 1"]
CALLS = [
    "clamp_(-1, 1)", "clamp_(max={})", "clip_(min={})", "pow_(2)", "remainder_({})", "fmod_({})", "square_()",
    "cumsum_(0)", "cumprod_(-1)", "tril_()", "triu_(1)", "gt_({})", "eq_({})", "subtract_({})", "negative_()",
    "lerp_(w, 0.25)", "addcmul_(w, w)", "addcdiv_(w, w.abs() + 1, value=2)", "hypot_(w.abs() + 1)",
    "xlogy_({})", "addmm_(-x, -x)", "masked_fill_(w > 0, w.mean())", "clamp_(max=y.add_(1).amax())",
    "scatter_(0, torch.tensor([[1, 0, 2]]), 5)", "index_copy_(0, torch.tensor([1]), x[:1] * 2)",
]  # fmt: skip
BLOCKS = [
    "with torch.no_grad():\n{}",
    "with torch.set_grad_enabled(False):\n{}",
    "mode = torch.no_grad()\nmode.__enter__()\ntry:\n{}\nfinally:\n    mode.__exit__(None, None, None)",
    "for _ in range(2):\n{}",
    "for _ in range(2):\n{}\n    before.append(y)",
    "for _ in range(2):\n{}\n    y = base",
    "if len(x) > 1:\n{}",
    "try:\n{}\nfinally:\n    before.append(y)",
    "def change():\n    nonlocal y\n{}\nchange()",
    "@torch.no_grad()\ndef change(y):\n{}\nchange(y)",
]


def in_place(random):
    lines = ["before = []", "base = x * 3", f"y = {random.choice(random.choice([NEW, NEW, SHARED]))}"]
    lines.append(random.choice(KEEPERS) if random.random() < 0.6 else "other = lambda: base")
    for _ in range(random.choice([1, 1, 2])):
        write = _write(random)
        lines.append(random.choice(BLOCKS).format(indent(write, "    ")) if random.random() < 0.4 else write)
    lines += random.choice(
        [[], [], ["y.mul_(2)"], ["base.add_(1)"], ["y.reshape(-1).add_(1)"], ["y = wrap(y) + wrap(4)"]]
    )
    return [*lines, "return y, base, other(), *before"]


def _write(random):
    target, operand = random.choice(random.choice([["y"], TARGETS])), random.choice(OPERANDS)
    kind = random.random()
    if kind < 0.3 and not target.endswith(")"):
        return f"{target} {random.choice(['%=', '//='])} {operand}" if kind < 0.25 else f"{target} **= n + 1"
    call = f"{target}.{random.choice(CALLS).format(operand)}"
    if kind > 0.9:
        call = f"torch.clamp_({target}, max={operand})"
    return random.choice(["{}", "{}", "{}", "y = {}", "before.append({})"]).format(call)


TESTS = ["n < 2", "x.sum() > 0", "n % 2", "1 <= n < 3", "n > 2 or w[0] > 0", "not n == 1", "x[:1, :1] > 0"]
SMOOTH = ["x", "-x", "x * 0.1", "x**2 / 2", "x.sin()", "twice(x)", "torch.zeros_like(x)", "size", "x + n"]
RISKY = [
    "x.sqrt()", "x / n", "root", "root * 2", "x.sum()", "w", "0.1", "x[n]", "x.add_(1)", "(x * 99).exp()",
    "x[None]", "x * w", "x.log()", "same(x)", "w.sum()",
]  # fmt: skip


def branches(random):
    lines = ["size = x.abs()", "root = x.sqrt()"]
    results = [random.choice(SMOOTH if random.random() < 0.8 else RISKY) for _ in range(random.randint(2, 3))]
    for keyword, result in zip(["if", "elif"], results[:-1], strict=False):
        lines.append(f"{keyword} {random.choice(TESTS)}:\n    return {result}")
    return [*lines, f"return {results[-1]}"]


FACTORIES = [
    "torch.zeros(3, 3)", "torch.ones((3, 3), dtype=torch.float64)", "torch.full((3, 3), 2)",
    "torch.full((3, 3), -0.5)", "torch.zeros(3, 3, dtype=None)", "torch.zeros(3, 3, dtype=dtype)",
    "torch.ones_like(model)", "torch.zeros_like(model, dtype=dtype)", "torch.zeros(3, 3).double()",
    "torch.zeros(3, 3, dtype=w.dtype)", "torch.full((3, 3), LIMIT)",
]  # fmt: skip
WRITES = ["out[0] = w", "out[1:] = x[1:] * 2", "out += x", "out[0, 0] = n / 2", "view.copy_(x.sin())"]


def factories(random):
    return [
        f"dtype = {random.choice(['None', 'torch.float64'])}",
        f"model = torch.eye(3, dtype={random.choice(['torch.int32', 'torch.float64'])})",
        f"out = {random.choice(FACTORIES)}",
        "view = out.t()",
        *random.sample(WRITES, random.randint(1, 2)),
        "return out, view",
    ]


KINDS = {"VG201": in_place, "VG101": branches, "VG104": factories}


def program(code, random):
    body = indent("\n".join(KINDS[code](random)), "    ")
    head = HEAD + BOX if "Box" in body else HEAD
    return f"{head}\ndef f(x, w, n):\n{body}\n\ndef main(x, w, n):\n    return torch.vmap(f)(x, w, n)\n"
