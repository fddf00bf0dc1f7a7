"""Lists, tuples, sets, dicts and strings: their constructors and methods."""

from dataclasses import replace

from vmapguard_lint.flow.containers import extend, forget_order, set_item
from vmapguard_lint.flow.events import Spot
from vmapguard_lint.flow.hierarchy import all_fields
from vmapguard_lint.flow.identity import as_key, from_key
from vmapguard_lint.flow.lattice import join_all, vague
from vmapguard_lint.flow.library.registry import MODELS, model, named_model
from vmapguard_lint.flow.machine import Machine
from vmapguard_lint.flow.objects import External, Invocation, Partial
from vmapguard_lint.flow.protocols import any_item, items_of, read_on_host, truth
from vmapguard_lint.flow.values import (
    NONE,
    NUMBER,
    OTHER,
    TEXT,
    UNKNOWN,
    Const,
    Dict,
    Plain,
    Seq,
    Value,
    text,
)

_LIST, _DICT = "builtins.list", "builtins.dict"


def member(owner: Seq | Dict | Const | Plain, name: str, spot: Spot) -> Value | None:
    if isinstance(owner, Seq) and owner.kind == "results":  # Such as `.values` of `topk`.
        return owner.members[-1 if name == "indices" else 0]
    if isinstance(owner, Const) and owner != NONE and name == "value":  # Only a member of an enum has it.
        return owner
    method = (
        f"{_LIST if isinstance(owner, Seq) else _DICT if isinstance(owner, Dict) else 'builtins.str'}.{name}"
    )
    if method in MODELS:
        return Partial(External(method), Invocation(spot, (owner,)))
    return UNKNOWN if isinstance(owner, (Const, Plain)) else None


@named_model("builtins", "list", "tuple", "set", "frozenset")
@named_model("collections", "deque")
@named_model("torch", "Size")
def _sequence(name: str, m: Machine, call: Invocation) -> Value:
    source = items_of(m, call.get(0, default=Seq("list", [])), call.spot)
    return replace(source, kind="set" if "set" in name else "list" if name in ("list", "deque") else "tuple")


@model("builtins", "dict")
@model("collections", "OrderedDict")
def _dict(m: Machine, call: Invocation) -> Value:
    result = Dict({}, None, m.context)
    _update(m, call.after(result))
    return result


@model("collections", "defaultdict")
def _defaultdict(m: Machine, call: Invocation) -> Value:
    return Dict({}, m.call(call.get(0), call.given()), m.context)


@model(_DICT, "fromkeys")
def _from_keys(m: Machine, call: Invocation) -> Value:
    keys, value = items_of(m, call.get(0), call.spot), call.get(1, default=NONE)
    result = Dict({}, keys.rest and value, m.context)
    for key in keys.items:
        set_item(m, result, key, value, call.spot)
    return result


@named_model(_LIST, "append", "add", "extend", "insert", "appendleft")
def _grow(name: str, m: Machine, call: Invocation) -> Value:
    target, added = call.get(0), call.get(2 if name == "insert" else 1)
    if isinstance(target, Seq):
        extend(
            m, target, items_of(m, added, call.spot) if name == "extend" else Seq("list", [added]), call.spot
        )
        if name in ("insert", "appendleft"):
            forget_order(target)
    return NONE


@named_model(_LIST, "pop", "popleft", "remove", "reverse", "sort", "clear", "discard")
@named_model(_DICT, "popitem", "clear")
def _shrink(name: str, m: Machine, call: Invocation) -> Value:
    target = call.get(0)
    if name == "sort":
        m.call(External("builtins.sorted"), call)
    if not isinstance(target, (Seq, Dict)):
        return m.unknown()
    is_sure = m.context.surely_follows(target.born)
    if (
        name == "pop"
        and is_sure
        and isinstance(target, Seq)
        and target.items
        and not target.rest
        and len(call.positional) == 1
    ):
        return target.items.pop()
    forget_order(target)
    if name == "clear" and is_sure:
        target.rest = None
    return target.rest if name in ("pop", "popleft") and target.rest else m.unknown()


@named_model(_LIST, "index", "count")
def _search(name: str, m: Machine, call: Invocation) -> Value:
    if any(vague(item) == NUMBER for item in items_of(m, call.get(0), call.spot).members):
        truth(m, call.get(1), call.spot, f"`{name}()`")
    return NUMBER


@model(_LIST, "copy")
@model(_DICT, "copy")
def _copy(m: Machine, call: Invocation) -> Value:
    return _dict(m, call) if isinstance(call.get(0), Dict) else _sequence("list", m, call)


@model(_LIST, "__setitem__")
@model(_DICT, "__setitem__")
def _set_item(m: Machine, call: Invocation) -> Value:
    if isinstance(target := call.get(0), (Seq, Dict)):
        set_item(m, target, call.get(1), call.get(2), call.spot)
    return NONE


@model(_LIST, "_replace")
def _replace_fields(m: Machine, call: Invocation) -> Value:
    old = call.get(0)
    if not isinstance(old, Seq) or old.cls is None or call.more_keywords:
        return m.unknown()
    return replace(
        old, items=[call.keywords.get(n, v) for n, v in zip(all_fields(old.cls), old.items, strict=False)]
    )


@model(_LIST, "_asdict")
def _fields_as_dict(m: Machine, call: Invocation) -> Value:
    source = call.get(0)
    if not isinstance(source, Seq) or source.cls is None:
        return m.unknown()
    return Dict(dict(zip(all_fields(source.cls), source.items, strict=False)), None, m.context)


@named_model(_DICT, "items", "keys", "values")
def _view(name: str, m: Machine, call: Invocation) -> Value:
    source = call.get(0)
    if not isinstance(source, Dict):
        return m.unknown()

    def shown(key: Value, value: Value) -> Value:
        return {"items": Seq("tuple", [key, value]), "keys": key, "values": value}[name]

    known = [shown(from_key(key), value) for key, value in source.entries.items()]
    return Seq("iterator", known, source.rest and shown(OTHER, source.rest))


@named_model(_DICT, "get", "pop", "setdefault")
def _look_up(name: str, m: Machine, call: Invocation) -> Value:
    source, key, default = call.get(0), as_key(call.get(1)), call.get(2, default=NONE)
    if not isinstance(source, Dict):
        return m.unknown()
    if isinstance(key, Const) and key.value in source.entries:
        found = source.entries[key.value]
    else:
        possible = source.members[len(source.entries) :] if isinstance(key, Const) else source.members
        found = join_all([*possible, default])
        if name == "setdefault":
            set_item(m, source, key, found, call.spot)
    if name == "pop" and isinstance(key, Const) and m.context.surely_follows(source.born):
        source.entries.pop(key.value, None)
    elif name == "pop":
        forget_order(source)
    return found


@model(_DICT, "update")
def _update(m: Machine, call: Invocation) -> Value:
    target, source = call.get(0), call.get(1, default=NONE)
    if not isinstance(target, Dict):
        return NONE
    if isinstance(source, Dict):
        source = _view("items", m, call.given(source))
    pairs = Seq("list", []) if source == NONE else items_of(m, source, call.spot)
    for index, pair in enumerate(pairs.members):
        both = (
            pair.items
            if isinstance(pair, Seq) and len(pair.items) == 2
            else [OTHER, any_item(m, pair, call.spot)]
        )
        set_item(m, target, both[0] if index < len(pairs.items) else OTHER, both[1], call.spot)
    for name, value in call.keywords.items():
        set_item(m, target, Const(name), value, call.spot)
    if call.more_keywords:
        forget_order(target, m.unknown())
    return NONE


@model("builtins.str", "format")
def _format(m: Machine, call: Invocation) -> Value:
    template = text(call.get(0)) or ""
    if template.count("{") == template.count("{:"):  # Each field has a format spec.
        for value in call.without(1).values if "{" in template else ():
            read_on_host(m, value, call.spot, "`str.format`")
    return TEXT
