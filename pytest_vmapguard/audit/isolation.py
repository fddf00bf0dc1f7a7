"""Keeps an audit from leaving traces in the program around it."""

import random
import sys
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar

import torch

from pytest_vmapguard.audit.sample_call import SampleCall
from pytest_vmapguard.dispatch.precision import full_float32
from pytest_vmapguard.guarding import capture

_AUDITING = ContextVar("auditing", default=False)


@contextmanager
def isolated(call: SampleCall) -> Iterator[None]:
    """Hide warnings and fallbacks, switch TF32 off, and put back random states and modules' buffers."""
    with ExitStack() as stack:
        stack.callback(_AUDITING.reset, _AUDITING.set(True))
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")
        stack.enter_context(capture())
        stack.callback(random.setstate, random.getstate())
        if numpy_random := sys.modules.get("numpy.random"):
            stack.callback(numpy_random.set_state, numpy_random.get_state())
        for generator in _generators(call):
            stack.callback(generator.set_state, generator.get_state())
        for module in modules(call):
            stack.enter_context(buffers_kept(module))
        stack.enter_context(full_float32())
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        yield


def is_auditing() -> bool:
    return _AUDITING.get()


def random_state(call: SampleCall) -> list[bytes]:
    """A value that changes whenever the call draws from one of torch's generators."""
    return [bytes(generator.get_state().tolist()) for generator in _generators(call)]


def modules(call: SampleCall) -> list[torch.nn.Module]:
    candidates = (call.fn, getattr(call.fn, "__self__", None), *call.leaves)
    return [candidate for candidate in candidates if isinstance(candidate, torch.nn.Module)]


@contextmanager
def buffers_kept(module: torch.nn.Module) -> Iterator[None]:
    """Lend the module copies of its buffers, which it may write to or replace."""
    originals = [
        (owner, name, buffer)
        for owner in module.modules()
        for name, buffer in owner.named_buffers(recurse=False)
        if not torch.nn.parameter.is_lazy(buffer)
    ]
    for owner, name, buffer in originals:
        setattr(owner, name, buffer.detach().clone())
    try:
        yield
    finally:
        for owner, name, buffer in originals:
            setattr(owner, name, buffer)


def _generators(call: SampleCall) -> list[torch.Generator]:
    passed = [leaf for leaf in call.leaves if isinstance(leaf, torch.Generator)]
    on_cuda = torch.cuda.default_generators if torch.cuda.is_initialized() else ()
    return [torch.default_generator, *on_cuda, *passed]
