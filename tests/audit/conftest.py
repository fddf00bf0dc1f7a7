import itertools

import pytest
import torch

serial = itertools.count()


class Definer:
    """Defines ops that last for one test."""

    def __init__(self):
        self.library = torch.library.Library("audited", "FRAGMENT")
        self.custom_ops = []

    def __call__(
        self, kernel, rule=None, *, pointwise=False, mutates=(), schema=None, key="CompositeExplicitAutograd"
    ):
        """By `Library.define`. A rule gets the op, the in_dims and the op's arguments."""
        name = f"op{next(serial)}"
        schema = schema or torch.library.infer_schema(kernel, mutates_args=mutates)
        self.library.define(name + schema, tags=(torch.Tag.pointwise,) * pointwise)
        self.library.impl(name, kernel, key)
        op = getattr(torch.ops.audited, name).default
        if rule:
            torch.library.register_vmap(
                op, lambda info, dims, *a, **k: rule(op, dims, *a, **k), lib=self.library
            )
        return op

    def custom(self, kernel, rule=None, *, mutates=()):
        """By `custom_op`."""
        op = torch.library.custom_op(f"audited::op{next(serial)}", kernel, mutates_args=mutates)
        if rule:
            op.register_vmap(lambda info, dims, *a, **k: rule(op, dims, *a, **k))
        self.custom_ops.append(op)
        return op


@pytest.fixture
def define():
    definer = Definer()
    yield definer
    for library in (definer.library, *(op._lib for op in definer.custom_ops)):
        library._destroy()
