"""Libraries that compute on the host, and the random numbers that torch does not see."""

from dataclasses import replace

from vmapguard_lint.flow.context import DIFFERENTIATING, FUNCTORCH_BATCHING, Mode
from vmapguard_lint.flow.events import AutogradCall, SilentDifference, Spot
from vmapguard_lint.flow.hierarchy import external_base
from vmapguard_lint.flow.lattice import tensors
from vmapguard_lint.flow.library.logged import is_only_logged
from vmapguard_lint.flow.library.registry import listed
from vmapguard_lint.flow.machine import Machine
from vmapguard_lint.flow.objects import External, Instance, Invocation
from vmapguard_lint.flow.protocols import any_item, read_on_host
from vmapguard_lint.flow.values import ARRAY, NONE, NUMBER, OTHER, Seq, Tensor, Value

_NUMERIC = ("math", "cmath", "statistics", "numpy", "scipy")
# These call the tensor's own methods, or look only at its shape.
_LEAVE_TENSORS_ALONE = listed(
    "math.prod math.sumprod numpy.shape numpy.ndim numpy.size numpy.squeeze numpy.swapaxes "
    "numpy.iterable numpy.split numpy.array_split numpy.real numpy.imag"
)
_MAKE_ARRAYS = frozenset(
    f"numpy.{name}" for name in listed("array asarray zeros ones empty full eye arange linspace")
)
_GENERATORS = frozenset(
    {
        "random.Random",
        "random.SystemRandom",
        "numpy.random.default_rng",
        "numpy.random.RandomState",
        "numpy.random.Generator",
    }
)
_NO_DRAW = frozenset({"getstate", "get_state", "spawn", "bit_generator"})
_SEEDING = frozenset({"seed", "setstate", "set_state"})


def call(m: Machine, name: str, given: Invocation) -> Value | None:
    """The result of a call into one of these libraries, and None for any other."""
    package, _, last = name.rpartition(".")
    if name in _GENERATORS:
        return Instance(External(name), m.context, constructor=given)
    if package in ("random", "numpy.random") or (name.startswith("scipy.stats.") and last == "rvs"):
        if last in _SEEDING and m.context.levels:
            m.context = replace(m.context, seeded=True)
        return m.unknown() if last[0].isupper() else _draw(m, name, given, is_fresh=not m.context.seeded)
    if name.partition(".")[0] not in _NUMERIC:
        return None
    if name in _LEAVE_TENSORS_ALONE:
        return m.unknown() if tensors(*given.values) else OTHER
    if any(read_on_host(m, tensor, given.spot, f"`{name}`") for tensor in tensors(*given.values)):
        return m.unknown()
    if package in ("math", "cmath", "statistics"):
        return NUMBER
    if any(isinstance(value, Tensor) and value.wrapped and value.rank != 0 for value in given.values):
        check_conversion(m, given.spot, f"passing a tensor to `{name}`")
    return ARRAY if name in _MAKE_ARRAYS else OTHER if package == "numpy" else External(f"{name}()")


def check_conversion(m: Machine, spot: Spot, operation: str) -> None:
    """Under a transform that differentiates, no tensor has storage that an array could share."""
    if m.context.has(DIFFERENTIATING) and m.context.has(FUNCTORCH_BATCHING):
        m.emit(AutogradCall(spot=spot, feature="numpy", operation=operation))


def is_generator(value: Value) -> bool:
    return external_base(value) in _GENERATORS


def draw_from(m: Machine, generator: Instance, method: str, given: Invocation) -> Value:
    """A generator that the mapped function makes from a seed gives a loop the same numbers too."""
    seed = generator.constructor.get(0, "seed", default=NONE) if generator.constructor else NONE
    is_local = bool(generator.born.mapping) and generator.born.mapping >= m.context.mapping
    if method in _SEEDING and m.context.levels:
        m.context = replace(m.context, seeded=True)
    is_fresh = not m.context.seeded and not (is_local and seed != NONE)
    return _draw(m, f"{external_base(generator)}().{method}", given, is_fresh=is_fresh)


def _draw(m: Machine, name: str, given: Invocation, *, is_fresh: bool) -> Value:
    last = name.rpartition(".")[2]
    if last in _NO_DRAW or last in _SEEDING:
        return m.unknown()
    # randomness="same" says that one draw for all samples is what is wanted.
    is_shared = any(
        level.mode is Mode.LEGACY_VMAP or level.randomness in ("error", "different")
        for level in m.context.mapping
    )
    function = m.frame.function
    if is_fresh and is_shared and not (function and is_only_logged(function.node, given.spot.node)):
        m.emit(SilentDifference(spot=given.spot, kind="random", operation=f"`{name}`"))
    if last == "choice" and isinstance(given.get(0), Seq):
        return any_item(m, given.get(0), given.spot)
    return OTHER if last not in ("sample", "choices", "choice", "permutation") else m.unknown()
