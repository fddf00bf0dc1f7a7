"""What to write in place of an op that vmap cannot batch."""


def remedy(op: str, *, legacy: bool = False) -> str:
    """One or two sentences on how to avoid the fallback of `op`, a name such as `aten::lerp_.Scalar`."""
    if legacy:
        return (
            "Use torch.func (vmap, jacrev, hessian), which has far more batching rules than the legacy vmap."
        )
    if not op.startswith("aten::"):
        return f'Give it a batching rule with torch.library.register_vmap("{op}", rule).'
    return "Rewrite it with ops that have a batching rule, or call it outside vmap on the whole batch."
