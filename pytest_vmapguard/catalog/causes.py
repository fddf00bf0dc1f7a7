"""The one table of why vmap raises, and what to write instead. The tests run every example."""

from dataclasses import dataclass

from pytest_vmapguard.catalog.outcomes import Cause


@dataclass(frozen=True)
class KnownCause:
    name: str
    code: str
    """The linter's rule for it."""
    why: str
    """A short phrase, and after a colon what else there is to say."""
    remedy: str
    example: str
    """Defines `f` of one sample of 3 numbers, and `over(f)` unless that is `torch.vmap(f)`.

    `-` starts the lines of the failing version alone, and `+` those of the mended one.
    """
    wordings: tuple[str, ...]
    """Patterns of which the message must have one. One with `\\n` also sees the frame that raised."""
    passes: str = ""
    """A pattern for a frame that the error must have passed, as `module.function: source line`."""
    kind: Cause | None = None
    """As which cause the catalog stores it. The first row of a kind speaks for it."""
    is_only_vmaps: bool = True
    """False for wordings that torch also uses outside vmap."""
    is_refusal: bool = True
    """False where the fault may be the caller's, and not something that vmap cannot run."""
    needs_gpu: bool = False

    @property
    def brief(self) -> str:
        return self.why.partition(":")[0]


_NO_RULE_FOR = r"Batching rule not implemented for "
_NO_MEMORY = r"Cannot access data pointer"
_SHAPE_GROWS = r"output with shape \[([\d, ]*)\] doesn't match the broadcast shape \[\d+(, \d+)*?(, )?\1\]"
_MUTATES_CAPTURED = r"would mutate a captured Tensor"
_NO_SETUP_CONTEXT = r"must override the setup_context"
UNCHANGED = " Or run the code unchanged, with `pytest_vmapguard.batching.vmap` in place of `torch.vmap`."
_HALF = r"(c10::)?(BFloat16|Half)"

CAUSES = (
    KnownCause(
        "control-flow",
        "VG101",
        "data-dependent control flow: each sample could take another branch",
        "Compute both results and choose with `torch.where(condition, a, b)`. If the branch guards a "
        "singularity, as of `log` or a division, make the input safe too, or the gradient is NaN: "
        "`torch.where(condition, x, 1).log()`." + UNCHANGED,
        """
          def f(x):
        -     return x[0].log() if x[0] > 0 else x[1]
        +     safe = torch.where(x[0] > 0, x[0], 1)
        +     return torch.where(x[0] > 0, safe.log(), x[1])
        """,
        (
            "It looks like you're attempting to use a Tensor in some data-dependent control flow",
            # Under grad, torch has one message for this and for `.item()`.
            r"(?s)data-dependent control flow.*\n(?!.*\.item\(\)).*\b(if|elif|while|assert|and|or|not)\b",
            rf"{_NO_RULE_FOR}aten::is_nonzero",
        ),
        kind=Cause.CONTROL_FLOW,
    ),
    KnownCause(
        "cond-under-grad",
        "VG101",
        "torch.cond under a derivative of torch.func, which it does not support",
        "Compute both results and choose with `torch.where(condition, a, b)`.",
        """
          def f(x):
        -     return torch.cond(x[0] > 0, lambda a: a.sin(), lambda a: a.cos(), (x,))
        +     return torch.where(x[0] > 0, x.sin(), x.cos())
        """,
        (r"Expected FakeTensor|TransformType\.(Grad|Jvp)|capture(d)? completely|functorch tracing attempt",),
        passes=r"_higher_order_ops\.cond\.",
        is_only_vmaps=False,
    ),
    KnownCause(
        "item",
        "VG102",
        "a batched tensor is turned into one Python number: by .item(), float(), int() or use as an index",
        "Keep it a tensor: use torch's functions in place of `math`, `torch.stack` in place of "
        "`torch.tensor([...])`, and `gather` for an index. If it is the same for every sample, pass it with "
        "`in_dims=None`." + UNCHANGED,
        """
          def f(x):
        -     return x / math.sqrt(x.square().sum().item() + 1)
        +     return x / torch.sqrt(x.square().sum() + 1)
        """,
        (r"calling \.item\(\) on a Tensor", rf"{_NO_RULE_FOR}aten::(item|_local_scalar_dense)\b"),
        kind=Cause.ITEM,
    ),
    KnownCause(
        "compiler-inside",
        "VG203",
        "torch.compile or torch.jit.trace runs inside vmap, and neither can trace a batched tensor",
        "Compile the mapped function, as in `torch.compile(torch.vmap(f))`, and call the plain one inside.",
        """
        - f = torch.compile(lambda x: x.sin() * 2, backend="aot_eager", fullgraph=True)
        + f = lambda x: x.sin() * 2
        + over = lambda f: torch.compile(torch.vmap(f), backend="aot_eager", fullgraph=True)
        """,
        (r"functorch tracing attempt|torch\.func\.\w+\(fn\) requires the function to be inlined", _NO_MEMORY),
        passes=r"torch\._dynamo\.eval_frame\.|torch\.jit\._trace\.",
        is_only_vmaps=False,
    ),
    KnownCause(
        "host-memory",
        "VG102",
        "a batched tensor's memory is read, by .numpy(), .tolist() or an extension, and it has none",
        "Use torch's functions. Code that cannot be rewritten goes into the `forward` of an "
        "`autograd.Function` with a `vmap` static method, which gets the whole batch as a plain tensor.",
        """
        + class Sine(torch.autograd.Function):
        +     forward = staticmethod(lambda x: torch.as_tensor(numpy.sin(x.detach().numpy())))
        +     setup_context = staticmethod(lambda ctx, inputs, output: ctx.save_for_backward(*inputs))
        +     backward = staticmethod(lambda ctx, grad: grad * ctx.saved_tensors[0].cos())
        +     vmap = staticmethod(lambda info, in_dims, x: (Sine.apply(x), in_dims[0]))
        +
          def f(x):
        -     return torch.as_tensor(numpy.sin(x.numpy()))
        +     return Sine.apply(x)
        """,
        (_NO_MEMORY,),
        kind=Cause.ITEM,
        is_only_vmaps=False,
    ),
    KnownCause(
        "dynamic-shape",
        "VG103",
        "a data-dependent shape: each sample could give a result of another size",
        "Keep every element, and mask with `torch.where(mask, x, 0)`. Where the op takes a size, state it.",
        """
          def f(x):
        -     return x[x > 0].sum()
        +     return torch.where(x > 0, x, 0).sum()
        """,
        ("dynamic shape", "return a differently shaped", "requires the `output_size` argument"),
        kind=Cause.DYNAMIC_SHAPE,
        is_only_vmaps=False,
    ),
    KnownCause(
        "class-count",
        "VG103",
        "a data-dependent shape: one_hot takes the number of classes from the data",
        "Pass `num_classes`. Under `grad`, where `one_hot` raises anyway, write `index[..., None] == "
        "torch.arange(n)`." + UNCHANGED,
        """
          def f(x):
        -     return F.one_hot(x.argmax()) * x.sum()
        +     return (x.argmax()[..., None] == torch.arange(3)) * x.sum()
        """,
        ("positive num_classes",),
        kind=Cause.DYNAMIC_SHAPE,
    ),
    KnownCause(
        "recurrent-layer",
        "VG110",
        "a recurrent layer: its fused op has no batching rule, and the state that it starts with is not "
        "batched",
        "Call `pytest_vmapguard.batching.repair()`, which gives `nn.LSTM`, `nn.GRU` and `nn.RNN` a rule. "
        "Under `grad` it is also enough to pass a state `hx` that is made from the input, as in"
        "`x.new_zeros(layers, batch, hidden)`." + UNCHANGED,
        """
          layer = nn.GRU(1, 2)

          def f(x):
        -     return layer(x.view(3, 1, 1))[1]
        +     return layer(x.view(3, 1, 1), x.new_zeros(1, 1, 2))[1]
        +
        + over = lambda f: pytest_vmapguard.batching.repaired()(torch.vmap(f))
        """,
        (_NO_RULE_FOR, _SHAPE_GROWS, _NO_MEMORY),
        passes=r"torch\.nn\.modules\.rnn\.",
        is_only_vmaps=False,
    ),
    KnownCause(
        "unbatched-write",
        "VG104",
        "a batched value is written into a tensor that is not batched",
        "Make the target from a batched tensor, as in `x.new_zeros(shape, dtype=dtype)`; without `dtype` it "
        "has that of `x`. Or compute the result out of place: `a = a + b`, `torch.stack`, `index_put`."
        + UNCHANGED,
        """
          def f(x):
              index = x.argsort()
        -     ranked = torch.zeros(3)
        +     ranked = index.new_zeros(3, dtype=x.dtype)
              ranked[index] = x
              return ranked
        """,
        (r"vmap: .*\*extra_args\) is not possible", _SHAPE_GROWS),
        kind=Cause.UNBATCHED_WRITE,
        is_only_vmaps=False,
    ),
    KnownCause(
        "running-stats",
        "VG110",
        "BatchNorm in training: every sample would write to the same running statistics",
        "Switch to eval mode with `.eval()`, to use the stored statistics. To train, "
        "`track_running_stats=False` or GroupNorm normalises each sample by itself: that is another model "
        "than one trained on batch statistics. For an ensemble, map over the buffers from "
        "`stack_module_state` too." + UNCHANGED,
        """
        - norm = nn.BatchNorm1d(1)
        + norm = nn.BatchNorm1d(1).eval()

          def f(x):
              return norm(x.view(3, 1))
        """,
        ("updated in place, were not batched", _MUTATES_CAPTURED),
        passes=r"(batch|instance)_?norm",
        kind=Cause.RUNNING_STATS,
    ),
    KnownCause(
        "captured-write",
        "VG107",
        "a tensor from outside is written to under a derivative of torch.func",
        "Pass it as an argument, or compute the new value out of place and return it.",
        """
          scale = torch.ones(3)

          def f(x):
        -     return x * scale.mul_(1.0)
        +     return x * scale.mul(1.0)
        """,
        (_MUTATES_CAPTURED,),
    ),
    KnownCause(
        "randomness",
        "VG106",
        "a random op: vmap has not been told whether the samples share its numbers",
        'Pass `randomness="different"` or `"same"` to each vmap around it, or switch the module to eval '
        "mode. Or draw the numbers outside, and pass them in as an argument.",
        """
        - dropout = nn.Dropout()
        + dropout = nn.Dropout().eval()

          def f(x):
              return dropout(x)
        """,
        ("randomness error mode", "do not yet support calling random operations"),
        kind=Cause.RANDOMNESS,
    ),
    KnownCause(
        "randomness-setting",
        "VG106",
        "a random op that does not fit vmap's randomness= setting",
        'Use `randomness="different"` with an out-of-place op, as in `mean + std * torch.randn_like(mean)`. '
        "Or draw the numbers outside, and pass them in as an argument.",
        """
        + noise = torch.randn(3)
        +
          def f(x):
        -     return x + torch.empty(3).normal_()
        +     return x + noise

          over = lambda f: torch.vmap(f, randomness="different")
        """,
        ("different inplace randomness", "same randomness with a batched tensor"),
        kind=Cause.RANDOMNESS,
    ),
    KnownCause(
        "autograd",
        "VG107",
        "an autograd call that torch.func's transforms forbid",
        "Take the derivative with `torch.func.grad`, `vjp` or `jacrev`, which compose with vmap. "
        "Read `.detach()` in place of `.data`.",
        """
          def f(x):
        -     x.requires_grad_().sin().sum().backward()
        -     return x.grad
        +     return torch.func.grad(lambda x: x.sin().sum())(x)
        """,
        (
            "called inside a functorch transform|inside of a function being transformed",
            "under vmap transform is not allowed",
        ),
        kind=Cause.AUTOGRAD,
    ),
    KnownCause(
        "grad-of-a-sample",
        "VG107",
        "torch.autograd.grad of a mapped value: a sample does not show that its batch requires grad",
        "Take the derivative with `torch.func.grad`, `vjp` or `jacrev`, which compose with vmap.",
        """
          def f(x):
        -     return torch.autograd.grad(x.sin().sum(), x)[0]
        +     return torch.func.grad(lambda x: x.sin().sum())(x)
        """,
        ("does not require grad",),
        passes=r"torch\.autograd\.grad:",
        is_only_vmaps=False,
    ),
    KnownCause(
        "checkpoint",
        "VG107",
        "a checkpoint or another hook on saved tensors, which torch.func's derivatives do not support",
        "Call the function directly. To save memory, pass `chunk_size` to the transform.",
        """
          def f(x):
        -     return torch.utils.checkpoint.checkpoint(torch.sin, x, use_reentrant=False)
        +     return torch.sin(x)
        """,
        ("don't yet support saved tensor hooks", "vmap over _NoopSaveInputs"),
    ),
    KnownCause(
        "custom-op-autograd",
        "VG205",
        "a custom op's register_autograd, which torch.func's derivatives cannot use",
        "Call `pytest_vmapguard.batching.transformable(op)` in place of the op. Or call the op in the "
        "`forward` of an `autograd.Function` that has `setup_context`, `backward` and "
        "`generate_vmap_rule = True`.",
        """
          @torch.library.custom_op("example::double", mutates_args=())
          def double(x: torch.Tensor) -> torch.Tensor:
              return 2 * x

          double.register_vmap(lambda info, in_dims, x: (double(x), in_dims[0]))
          double.register_autograd(lambda ctx, grad: 2 * grad)

        - f = double
        + f = pytest_vmapguard.batching.transformable(double)
        """,
        (_NO_SETUP_CONTEXT,),
        passes=r"torch\._library\.autograd\.",
    ),
    KnownCause(
        "function-setup-context",
        "VG205",
        "an autograd.Function without setup_context, which torch.func's transforms need",
        "Move `ctx` from `forward` to `setup_context(ctx, inputs, output)`. For vmap, set "
        "`generate_vmap_rule = True` if it uses only torch ops, or else write a `vmap` static method.",
        """
          class Double(torch.autograd.Function):
        -     forward = staticmethod(lambda ctx, x: 2 * x)
        +     generate_vmap_rule = True
        +     forward = staticmethod(lambda x: 2 * x)
        +     setup_context = staticmethod(lambda ctx, inputs, output: None)
              backward = staticmethod(lambda ctx, grad: 2 * grad)

          f = Double.apply
        """,
        (_NO_SETUP_CONTEXT,),
        kind=Cause.AUTOGRAD,
    ),
    KnownCause(
        "function-vmap",
        "VG205",
        "an autograd.Function that has no vmap rule",
        "In the class, set `generate_vmap_rule = True` if it uses only torch ops, or else write a `vmap` "
        "static method.",
        """
          class Double(torch.autograd.Function):
        +     generate_vmap_rule = True
              forward = staticmethod(lambda x: 2 * x)
              setup_context = staticmethod(lambda ctx, inputs, output: None)
              backward = staticmethod(lambda ctx, grad: 2 * grad)

          f = Double.apply
        """,
        ("but it does not have vmap support",),
    ),
    KnownCause(
        "forward-mode",
        "VG203",
        "forward mode reached an op without a formula for it: under no_grad, some derivatives choose such "
        "an op",
        "Take the derivative inside `with torch.enable_grad():`. If that still raises, use reverse mode "
        "alone, as in `jacrev(jacrev(f))` for a Hessian.",
        """
          def f(x):
        -     with torch.no_grad():
        +     with torch.enable_grad():
                  return torch.func.hessian(lambda x: F.silu(x).sum())(x)
        """,
        ("Trying to use forward AD with", "must implement the jvp function"),
        is_only_vmaps=False,
    ),
    KnownCause(
        "sparse",
        "VG203",
        "a sparse tensor met a batched one, and sparse tensors cannot be batched",
        "Use `.to_dense()`, and dense gradients in place of `sparse=True`. For a matrix that is too large "
        "for that, multiply the whole batch outside vmap.",
        """
        - matrix = torch.eye(3).to_sparse()
        + matrix = torch.eye(3).to_sparse().to_dense()

          def f(x):
              return (matrix @ x[:, None]).sin()
        """,
        (r"\bSparse(C[a-zA-Z]+)?\b|dense-sparse|sparse tensor",),
        is_only_vmaps=False,
    ),
    KnownCause(
        "autocast",
        "VG112",
        "probably autocast: it acts below vmap, so a batching rule can give another dtype than the op",
        "Switch autocast off around the code that vmap runs, the forward pass of a batched backward pass "
        "included: `with torch.autocast(device, enabled=False):`. Cast with `.to(dtype)` where you want half "
        "precision.",
        """
          model = nn.Sequential(nn.Linear(3, 3), nn.LayerNorm(3))
        - with torch.autocast("cpu"):
        + with torch.autocast("cpu", enabled=False):
              output, pull = torch.func.vjp(lambda x: model(x).float(), torch.ones(2, 3))

          def f(x):
              return pull(x.expand(2, 3))[0]
        """,
        (rf"(?s)(?=.*\b{_HALF}\b)(?=.*\b[Ff]loat\b).*(type|Type)", "at::autocast::", r"mixed dtype \(CPU\)"),
        is_only_vmaps=False,
        is_refusal=False,
    ),
    KnownCause(
        "shared-attention-mask",
        "VG203",
        "CUDA's fused attention got a mask that is not batched, which torch's rule does not repeat",
        "Run attention inside `with torch.nn.attention.sdpa_kernel(SDPBackend.MATH):`.",
        """
          def f(x):
              heads = x.repeat(8, 8).expand(2, 2, 8, 24).contiguous()
              mask = torch.ones(8, 8, dtype=torch.bool, device=x.device).tril()
        -     with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION):
        +     with sdpa_kernel(SDPBackend.MATH):
                  return F.scaled_dot_product_attention(heads, heads, heads, mask)
        """,
        (r"attn_bias: wrong shape \(batch dimension\)",),
        is_only_vmaps=False,
        needs_gpu=True,
    ),
    KnownCause(
        "memory-format",
        "VG203",
        "a memory format other than the contiguous one, which a batched tensor cannot be asked for",
        "Leave out `memory_format=` inside the mapped function. It changes only speed, not values.",
        """
          def f(x):
        -     return x.view(1, 3, 1, 1).contiguous(memory_format=torch.channels_last)
        +     return x.view(1, 3, 1, 1).contiguous()
        """,
        (r"NYI: .* inside of vmap",),
    ),
    KnownCause(
        "escape",
        "VG111",
        "a batched tensor has escaped from the mapped function: through a list, an attribute or a global",
        "Return it from the mapped function, and store what vmap gives back.",
        """
        - kept = []
        -
          def f(x):
        -     kept.append(x.sin())
              return x.sin()
        -
        - over = lambda f: lambda batch: torch.vmap(f)(batch) + kept[0]
        """,
        ("may have escaped from inside a function being vmapped",),
    ),
    KnownCause(
        "empty-batch",
        "VG201",
        "an empty batch reached an op that has no batching rule",
        "Return early for an empty batch, or write it with ops that have a rule.",
        """
          def f(x):
        -     return x.take(torch.tensor([0, 2]))
        +     return x[torch.tensor([0, 2])]

          over = lambda f: lambda batch: torch.cat([torch.vmap(f)(part) for part in batch.split([0, 4])])
        """,
        ("The fallback path does not support vmap over dims of size 0",),
    ),
    KnownCause(
        "out-argument",
        "VG105",
        "out= is not supported: no batching rule takes it, and neither does the fallback",
        "Leave out `out=`, and use the result of the call." + UNCHANGED,
        """
          def f(x):
        -     return torch.exp(x, out=torch.empty_like(x))
        +     return torch.exp(x)
        """,
        (r"aten::\w+\.\w*out\w*; the fallback path doesn't work on out= or view ops",),
        kind=Cause.OUT_ARGUMENT,
    ),
    KnownCause(
        "no-rule",
        "VG203",
        "no rule and no fallback: vmap can neither batch this op nor loop over it",
        "Write it with ops that have a batching rule, or call it outside vmap on the whole batch.",
        """
          def f(x):
        -     return x * torch.equal(x, x.abs())
        +     return x * (x == x.abs()).all()
        """,
        (
            _NO_RULE_FOR,
            "we do not yet support aten::",
            r"vmap over \S+ isn't supported",
            "not yet have a batching",
        ),
        kind=Cause.NO_RULE,
    ),
    KnownCause(
        "storage",
        "VG203",
        "not supported on a batched tensor: it has no storage of its own",
        "Write it with ops that have a batching rule, or call it outside vmap on the whole batch.",
        """
          def f(x):
        -     return x * x.untyped_storage().nbytes()
        +     return x * (x.numel() * x.element_size())
        """,
        ("Cannot access storage of Batched", "Can't detach views in-place"),
        kind=Cause.UNSUPPORTED,
        is_only_vmaps=False,
    ),
    KnownCause(
        "non-tensor-result",
        "VG109",
        "the mapped function returns something that is not a tensor",
        "Return tensors, alone or in a tuple, dict or NamedTuple, or give this result `None` in `out_dims`.",
        """
          def f(x):
        -     return len(x) / 2
        +     return x.sum() * len(x) / 2
        """,
        (r"^vmap\(.*must only return Tensors",),
    ),
    KnownCause(
        "dims",
        "VG108",
        "in_dims or out_dims do not fit the call",
        "Give one entry for each positional argument or result, and `None` for each that is not batched.",
        """
          f = torch.sin
        - over = lambda f: torch.vmap(f, in_dims=(0, None))
        + over = lambda f: torch.vmap(f, in_dims=(0,))
        """,
        (r"^vmap\(.*(in_dim|out_dim)", "Expected all tensors to have the same size in the mapped dimension"),
        is_refusal=False,
    ),
    KnownCause(
        "batch-dim",
        "VG108",
        "probably code that still expects its batch dim: under vmap it gets one sample, with one dim less",
        "Count dims from the end, as in `dim=-1` and `x[..., 0]`. Or give the sample a batch of one, as in "
        "`model(x[None])[0]`.",
        """
          def f(x):
        -     return F.normalize(x)
        +     return F.normalize(x, dim=-1)
        """,
        (
            "Dimension out of range|too many indices for tensor|Got incorrect dims for",
            r"(?i)expect\w* (at least )?(an? )?\d[- ]?(D\b|dim)|must be a (matrix|3D tensor)",
            "does not match the number of dimensions",
            r"(?s)^(tuple index out of range|not enough values to unpack).*\n.*\.(shape|size\(\))",
        ),
        is_only_vmaps=False,
        is_refusal=False,
    ),
)

BY_NAME = {cause.name: cause for cause in CAUSES}
BY_KIND = {cause.kind: cause for cause in reversed(CAUSES) if cause.kind}
