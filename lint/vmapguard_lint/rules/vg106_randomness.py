from pytest_vmapguard.catalog.causes import BY_NAME
from vmapguard_lint.events import RandomDraw
from vmapguard_lint.rule import Context, Example, Report, Reports, rule

_DRAW_OUTSIDE = "Draw the numbers outside, and pass them in as an argument."


@rule(
    "VG106",
    "forbidden-randomness",
    on=RandomDraw,
    summary="Random numbers that the `randomness=` setting forbids",
    why="""
    vmap cannot know whether you want one draw for each sample or one for all, so by default any random op
    raises, dropout in training mode included. Each of several nested vmaps needs the setting, and so does
    `jacfwd`. `hessian` and the legacy vmap allow no randomness.

    With `randomness="different"`, an op that fills an unbatched tensor in place still raises.
    `Normal.rsample` is one.
    """,
    examples=Example.from_diff("""
      def jitter(point):
    -     return point + torch.randn(3)  # VG106
    +     return point + torch.randn(3)

    - torch.vmap(jitter)(torch.zeros(5, 3))
    + torch.vmap(jitter, randomness="different")(torch.zeros(5, 3))
    """),
)
def randomness(event: RandomDraw, context: Context) -> Reports:
    draws = f"`{event.operation}` draws random numbers"
    if event.randomness in ("same", "different"):
        yield Report(
            f'{draws} in a way that `randomness="{event.randomness}"` does not allow',
            BY_NAME["randomness-setting"].remedy,
        )
    elif event.transform in ("vmap", "jacfwd"):
        yield Report(
            f"{draws}, which {event.transform} forbids by default",
            BY_NAME["randomness"].remedy.replace("each vmap", f"each {event.transform}"),
        )
    else:
        yield Report(f"{draws}, which {event.transform} does not allow", _DRAW_OUTSIDE)
