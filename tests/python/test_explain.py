import shutil
from xml.etree import ElementTree

import pytest
import torch
from torch import nn

import tilefuse
from graphs import fresh_compiler  # noqa: F401
from support import randn
from tilefuse._cli.bench import by_hand

pytestmark = pytest.mark.usefixtures("no_grad")
needs_graphviz = pytest.mark.skipif(not shutil.which("dot"), reason="Graphviz is not installed")
X, W = randn(8, 16), randn(16, 16)


def test_it_says_what_fused_and_the_bytes_saved():
    found = tilefuse.explain(lambda x, w, *, bias: (x @ w + bias).relu(), X, W, bias=W[0])
    assert found.fused == {"relu": ("product + bias", "product + activation")}
    assert (found.unfused, found.graphs, found.native_calls) == ({}, 1, 1)
    assert found.bytes_saved == 2 * X.nbytes


def test_it_says_what_did_not_and_why():
    def function(x, w):
        weights = (x @ x.T).softmax(-1)
        return (weights @ x).cumsum(0), weights, (x @ w).softmax(0), x.tanh() @ w

    text = str(tilefuse.explain(function, X, W))
    assert "not fused as 'attention', as '_softmax' has another user" in text
    assert "cumsum stays with PyTorch, as it has no native operator" in text
    assert "_softmax stays with PyTorch, as it goes along another axis than the last" in text
    assert "tanh runs by itself" in text


def test_layers_are_named_and_counted():
    model = nn.Sequential(*(by_hand.LlamaBlock(16, 2, 1, 24, 8) for _ in range(3)))
    found = tilefuse.explain(nn.Sequential(*by_hand.Vit(16, 2, 0, 4, 4).blocks, model), X[None])
    assert "(x3): attention, repeated key heads" in str(found)
    assert "0.1.gate.weight" in found.dot
    assert "gradient" not in str(found)
    with torch.enable_grad():
        assert "torch.no_grad()" in str(tilefuse.explain(model, X[None]))


def test_it_can_be_asked_any_number_of_times():
    def function(x):
        return (x @ x.T).relu()

    assert all(tilefuse.explain(function, randn(n, 4)).fused for n in range(1, 12))


@needs_graphviz
@pytest.mark.parametrize("name", ['a" ]; x -> y [z="', "<b>&lt;\\N\\l", "end\\", "größe 层"])
def test_names_stay_text(name, tmp_path):
    model = nn.Sequential()
    model.add_module(name, nn.Linear(16, 16))
    found = tilefuse.explain(nn.Sequential(model, nn.ReLU()), X)
    found.draw(tmp_path / "a picture.svg")
    picture = ElementTree.parse(tmp_path / "a picture.svg")
    assert any(f"{name}.weight" in text for text in picture.getroot().itertext())
    kinds = [element.get("class") for element in picture.iter()]
    assert (kinds.count("node"), kinds.count("edge")) == (9, 7)


def test_control_codes_are_not_printed():
    found = tilefuse.Explanation({"a\x1b[2J\nb": ("silu",)}, {}, 1, 1, 0, False, "")
    assert str(found).splitlines()[1] == r"  fused   a\x1b[2J\nb: silu"


def test_bad_input(tmp_path, monkeypatch):
    with pytest.raises(TypeError, match="fn is a Tensor; expected a function or a module"):
        tilefuse.explain(X)
    found = tilefuse.explain(lambda x: x @ x, W)
    for path in ("graph.gif", "missing/graph.svg"):
        with pytest.raises(ValueError, match=r"path is .*; expected a \.dot, \.svg"):
            found.draw(tmp_path / path)
    monkeypatch.setenv("PATH", "")
    with pytest.raises(FileNotFoundError, match="install Graphviz"):
        found.draw(tmp_path / "graph.svg")
    found.draw(tmp_path / "graph.dot")
    assert [path.read_text() for path in tmp_path.iterdir()] == [found.dot]
