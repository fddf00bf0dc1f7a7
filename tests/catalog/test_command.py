import pytest

from pytest_vmapguard import catalog, cli
from pytest_vmapguard.catalog import descriptions


@pytest.fixture
def op(capsys, tmp_path, monkeypatch):
    """Runs the command, and gives its status and its output with the wrapping undone."""
    monkeypatch.chdir(tmp_path)

    def run(name, version="2.13"):
        status = cli.main(["op", name, "--torch-version", version])
        captured = capsys.readouterr()
        return status, " ".join((captured.err if status else captured.out).split())

    return run


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("aten::histc", "aten::histc (torch 2.13) vmap falls back to a loop over the batch"),
        ("torch.ops.aten.lerp_.Scalar", "tags mutating, pointwise remedy Use `lerp`"),
        ("aten.sin.default", "vmap has a batching rule"),
        ("aten::index_add", "vmap falls back to a loop over the batch if `index` is batched, without"),
        ("aten::index_fill.int_Scalar", "vmap has a batching rule"),
        ("aten::block_diag", "remedy The rule in torch is itself a loop if `tensors` is batched. Replace"),
        ("index_select", "vmap(grad) the derivative falls back in aten::index_add if index is batched"),
        ("aten::index_put", "legacy vmap falls back"),
        ("lerp_.Tensor", "aten::lerp_.Tensor (torch 2.13)"),
        ("aten::add.out", "vmap raises: out= is not supported"),
        ("_thnn_fused_gru_cell", "cuda-only"),
        ("histc", "torch.histc (torch 2.13) vmap falls back in aten::histc"),
        ("F.one_hot", "vmap raises (a data-dependent shape) if num_classes is negative"),
        ("torch.Tensor.unfold", "jacrev the derivative falls back in aten::unfold_backward"),
        ("Tensor.lerp_", 'repair("aten::lerp_")'),
        ("nn.GRU", "raises in aten::gru.input (no rule and no fallback)"),
        ("Dropout", "randomness is 'error' and the module is training and p is positive"),
        ("BatchNorm1d", "`track_running_stats=False`"),
        ("Normal.rsample", "if randomness is 'different' or 'error'"),
        ("torch.topk", "cannot be batched dim, k"),
        ("torch.tanh", "remedy This is the legacy vmap"),
    ],
)
def test_what_it_says(op, name, words):
    status, text = op(name)
    assert status == 0
    assert words in text


def test_a_packet_lists_its_overloads_and_no_other_op(op):
    text = op("aten::lerp")[1]
    assert "aten::lerp.Scalar (" in text
    assert "aten::lerp.Tensor (" in text
    assert "lerp_" not in text


def test_a_bare_name_shows_each_spelling_that_behaves_differently(op):
    assert op("histc")[1].count("(torch 2.13)") == 1
    text = op("unfold")[1]
    assert "torch.Tensor.unfold (" in text
    assert "torch.nn.functional.unfold (" in text


@pytest.mark.parametrize(
    ("name", "version", "words"),
    [
        ("aten::histcc", "2.13", "Did you mean aten::histc?"),
        ("torch.one_hot", "2.13", "Did you mean torch.nn.functional.one_hot"),
        ("iscloze", "2.13", "Did you mean torch.isclose"),
        ("mylib::squash", "2.13", "`vmapguard audit MODULE`"),
        ("torch.hash_tensor", "2.6", "2.13, 2.14, 2.15, 2.16, but not for 2.6"),
        ("torch.histc vmap", "2.13", "has no 'torch.histc vmap'"),
        ("", "2.13", "has no ''"),
        ("histc", "new", "--torch-version: 'new' is not a version"),
    ],
)
def test_what_it_cannot_find(op, name, version, words):
    status, text = op(name, version)
    assert status == 2
    assert words in text


def test_the_version_comes_from_the_config(tmp_path, monkeypatch, capsys):
    (tmp_path / "pyproject.toml").write_text('[tool.vmapguard]\ntorch-version = "2.6"\n')
    monkeypatch.chdir(tmp_path)
    assert cli.main(["op", "aten::histc"]) == 0
    assert capsys.readouterr().out.startswith("aten::histc (torch 2.6)\n")


def test_every_spelling_can_be_put_in_words():
    data = catalog.load("2.13")
    for name in data.spelling_names():
        text = " ".join(line.text for line in descriptions.spelling_lines(data.spelling(name)))
        assert "=yes" not in text
        assert "#" not in text
