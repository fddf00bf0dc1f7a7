from vmapguard_lint.events import SilentDifference
from vmapguard_lint.rule import Context, Example, Report, Reports, rule


@rule(
    "VG112",
    "differs-from-a-loop",
    on=SilentDifference,
    summary="Code that gives another result under vmap than in a loop, without an error",
    why="""
    vmap runs the function once. A number from `random` or `numpy.random` is therefore drawn once and shared
    by all samples, whatever `randomness=` says; the rule is silent under `randomness="same"`, which asks for
    that, and for a number that is only logged. And `.requires_grad` of a batched tensor reads False, and
    `.grad_fn` None, even when the batch requires grad.
    """,
    examples=Example.from_diff("""
    - import random
      import torch

    - def jitter(point):
    -     return point + random.random()  # VG112
    + def jitter(point, noise):
    +     return point + noise

    - torch.vmap(jitter)(torch.zeros(4, 2))
    + torch.vmap(jitter)(torch.zeros(4, 2), torch.rand(4))
    """),
)
def silent_difference(event: SilentDifference, context: Context) -> Reports:
    if event.kind == "random":
        yield Report(
            f"{event.operation} is drawn once, and every sample gets the same number",
            'Draw with torch and pass `randomness="different"`, or draw outside vmap and map over them.',
        )
    else:
        yield Report(
            f"{event.operation} of a batched tensor hides that the batch requires grad",
            "Read it before the vmap call, and pass the answer in as a flag.",
        )
