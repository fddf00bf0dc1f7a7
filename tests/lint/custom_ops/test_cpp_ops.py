import pytest

CALLER = "import torch\ntorch.vmap(lambda x: torch.ops.my.f(x))(torch.randn(4, 3))\n"
DEFINED = 'TORCH_LIBRARY(my, m) {\n  m.def("f(Tensor x) -> Tensor");\n}\n'
RULE = 'TORCH_LIBRARY_IMPL(my, FuncTorchBatched, m) { m.impl("f", &rule); }\n'
LOOPS, RAISES = "once for each sample", "it raises"


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        (DEFINED, LOOPS),
        (
            'TORCH_LIBRARY_FRAGMENT(my, m) { m.def(TORCH_SELECTIVE_SCHEMA("my::f(Tensor x) -> Tensor")); }',
            LOOPS,
        ),
        ('STABLE_TORCH_LIBRARY(my, l) { l.def("f(Tensor(a!) x)" /* } */\n " -> ()"); }', RAISES),
        ('TORCH_LIBRARY_EXPAND(EXTENSION_NAME, m) { m.def(R"(f(Tensor x) -> Tensor[])"); }', RAISES),
        ('TORCH_LIBRARY(my, m) { m.def("g", &g).def("f", &f); }', LOOPS),
        ('TORCH_LIBRARY(my, m) { m.class_<C>("C").def("g", &C::g).def("f", &C::f); }', None),
        (DEFINED.replace("(my", "(other"), None),
        (f"/* {DEFINED} */", None),
        (DEFINED + RULE, None),
        (DEFINED + RULE.replace('"f"', '"g"'), LOOPS),
        (DEFINED + RULE.replace("FuncTorchBatched", "CUDA"), LOOPS),
        (f"{DEFINED}// {RULE}", LOOPS),
        (f"{DEFINED}#if 0\n{RULE}#endif\n", LOOPS),
        (DEFINED + "TORCH_LIBRARY_IMPL(my, FuncTorchBatched, m) { VMAP_SUPPORT(f, rule); }", None),
        (DEFINED + "TORCH_LIBRARY_IMPL(my, FuncTorchBatched, m) { add_rules(m); }", None),
        (DEFINED.replace("}", 'm.impl("f", c10::DispatchKey::FuncTorchBatched, &rule); }'), None),
    ],
)
def test_registrations_in_cpp(workspace, source, expected):
    workspace.write({"t.py": CALLER, "csrc/ops.cu": source})
    messages = [item["message"] for item in workspace.json()]
    assert [expected in message for message in messages] == [True] * bool(expected)


def test_the_remedy_is_in_cpp_and_names_the_definition(workspace):
    workspace.write({"t.py": CALLER, "csrc/ops.cpp": DEFINED.replace('");', '", {at::Tag::pointwise});')})
    [finding] = workspace.json()
    for part in ("csrc/ops.cpp:2", "TORCH_LIBRARY_IMPL(my, FuncTorchBatched, m)", "register_pointwise"):
        assert part in finding["help"]


def test_a_rule_counts_across_languages(workspace):
    in_python = "import torch\ntorch.library.register_vmap('my::f', rule)\n"
    workspace.write({"t.py": CALLER, "a.cpp": DEFINED, "a.py": in_python})
    assert workspace.found() == []
    workspace.write(
        {"a.cpp": RULE, "a.py": "import torch\ntorch.library.define('my::f', '(Tensor x) -> Tensor')"}
    )
    assert workspace.found() == []


def test_an_op_known_only_from_its_fake(workspace):
    workspace.write(
        {"t.py": CALLER, "fakes.py": "import torch\n@torch.library.register_fake('my::f')\ndef _(x): ..."}
    )
    [finding] = workspace.json()
    assert (finding["code"], "in this project" in finding["message"]) == ("VG204", True)


def test_a_changed_cpp_file_alone_shows_its_callers_past_the_cache(workspace):
    workspace.write(
        {"t.py": CALLER, "ops.cpp": DEFINED, "rules.cpp": RULE, "u.py": "from functorch import vmap"}
    )
    assert workspace.found("rules.cpp") == []
    workspace.write({"rules.cpp": "// Gone."})
    assert workspace.found("rules.cpp") == ["t.py:2 VG204"]
