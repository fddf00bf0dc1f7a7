from vmapguard_lint.events import KeptSnapshot, SplitBase
from vmapguard_lint.rule import Context, Example, Report, Reports, rule


@rule(
    "VG303",
    "aliased-mutation",
    on=(SplitBase, KeptSnapshot),
    summary="Under `torch.compile`, aliases that make a mutating op lose a write or clone the base",
    why="""
    `torch.compile` lets a custom op write to a copy of each mutated argument's base, writes the copies
    back, and then tries to do without them. Views of one base are fine. Two things are not:

    - `.detach()` and `.data` make a view look like a base of its own. With two bases for one piece of
      memory, the op works on a clone, and writing one back can undo the write to the other.
    - Inductor drops a `.clone()` of a slice. If the clone is used after the op has mutated the tensor,
      Inductor saves the old values by cloning the whole base, however large it is.

    The rule follows views through the compiled function and the helpers that it calls.
    """,
    examples=Example.from_diff("""
      @torch.library.custom_op("vg303::shift", mutates_args=("low", "high"))
      def shift(low: torch.Tensor, high: torch.Tensor) -> None:
          low.sub_(1)
          high.add_(1)

      @torch.compile
      def widen(bounds):
    -     shift(bounds.detach()[0], bounds[1])  # VG303
    +     bounds = bounds.detach()
    +     shift(bounds[0], bounds[1])
    @@
      @torch.library.custom_op("vg303::decay", mutates_args=("row",))
      def decay(row: torch.Tensor) -> None:
          row.mul_(0.9)

      @torch.compile
    + def loss_since(table, old):
    +     decay(table[0])
    +     return old - table[0]
    +
      def loss_of_first(table):
    -     old = table[0].clone()
    -     decay(table[0])  # VG303
    -     return old - table[0]
    +     return loss_since(table, table[0].clone())
    """),
)
def aliased_mutation(event: SplitBase | KeptSnapshot, context: Context) -> Reports:
    if isinstance(event, SplitBase):
        first, second = event.arguments
        yield Report(
            f"`{event.op}` mutates `{first}` and `{second}`, which share memory across a detach: "
            "`torch.compile` clones the base and can lose one of the writes",
            f"Take both views from one tensor. If you need the detach, call it once on `{event.base}` and "
            "take both from its result.",
        )
    else:
        yield Report(
            f"`{event.snapshot}` is used after `{event.op}` mutates `{event.base}`, so `torch.compile` "
            f"clones all of `{event.base}`",
            f"Clone `{event.snapshot}` outside the compiled function and pass it in, or let the op return "
            "what you need of the old values.",
        )
