"""A custom op without a batching rule, which no Python warning gives away, and its twin with one."""

import torch

from pytest_vmapguard.batching import register_pointwise

ROWS = torch.linspace(-3, 3, 256).reshape(64, 4)


@torch.library.custom_op("example::softsign", mutates_args=())
def softsign(x: torch.Tensor) -> torch.Tensor:
    return x / (1 + x.abs())


@torch.library.custom_op("example::batched_softsign", mutates_args=())
def batched_softsign(x: torch.Tensor) -> torch.Tensor:
    return x / (1 + x.abs())


register_pointwise(batched_softsign)


def energy(row):
    return softsign(row).square().sum()


def test_op_without_a_rule_falls_back():
    torch.testing.assert_close(torch.vmap(energy)(ROWS), softsign(ROWS).square().sum(1))


def test_op_with_a_rule_is_batched(vmap_guard):
    torch.testing.assert_close(torch.vmap(batched_softsign)(ROWS), softsign(ROWS))
