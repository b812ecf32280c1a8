"""What is made of a profile. Times are checked only against each other."""

import json
from xml.etree import ElementTree

import pytest
import torch

import tilefuse
from support import randn
from tilefuse import _native
from tiny_models import llama, token_ids

X, W = randn(256, 256), randn(512, 256)
LABELS = ["[bold red]x[/]", '$\\frac{"}$ </text>&', "_hidden", "=1+1"]


@pytest.fixture(scope="module")
def profile():
    _native.override_context(threads=2)
    with tilefuse.profile() as found:
        with found.label("outer"):
            with found.label("inner"):
                tilefuse.linear(X, W)
                tilefuse.linear(X, W)
            tilefuse.rms_norm(X[:1, :8], X[0, :8])
        tilefuse.rms_norm(X.repeat(8, 1), X[0])
        for label in [*LABELS, "a\x1b[2J\nb"]:
            with found.label(label):
                tilefuse.linear(X, W)
    _native.override_context()
    return found


def test_a_record_has_its_label_plan_and_workers(profile):
    first, second, tiny, plain = profile.records[:4]
    assert [r.label for r in (first, tiny, plain)] == ["outer/inner", "outer", ""]
    assert first.plan.startswith("outer products, weights staged in L2, blocks of ")
    assert ({span[0] for span in first.spans}, first.threads, tiny.spans) == ({0, 1}, 2, ())
    assert all(0 <= start <= start + seconds <= first.seconds for _, start, seconds in first.spans)
    assert first.start + first.seconds <= second.start


def test_the_summary_says_what_bounds_each(profile):
    found = {summary.label: summary for summary in profile.summary()}
    product, tiny = found["outer/inner"], found["outer"]
    assert (product.calls, product.flops) == (2, 4 * 256 * 256 * 512)
    assert (product.bound, found[""].bound, tiny.bound) == ("arithmetic", "memory", "overhead")
    assert tiny.balance == pytest.approx(0.5)
    assert 0 < product.balance <= 1


def test_the_unit_is_the_kernels():
    with tilefuse.profile() as found:
        for scheme in ("w8a8", "w4a8", "w4a16"):
            tilefuse.linear(X, tilefuse.quantize(W, scheme))
        with pytest.raises(RuntimeError, match="still recording"):
            found.table()
    assert [r.unit for r in found.records if r.op == "linear"] == ["int8", "int4", "float32"]


def test_labels_stay_text_in_the_table(profile):
    table = profile.table()
    assert all(f"{label}: linear" in table for label in [*LABELS, r"a\x1b[2J\nb"])
    assert "\x1b" not in table


def test_the_trace_has_a_track_for_each_worker(profile, tmp_path):
    profile.save_trace(tmp_path / "a trace.json")
    events = json.loads((tmp_path / "a trace.json").read_text())["traceEvents"]
    assert [e["args"]["name"] for e in events if e["ph"] == "M"] == [
        "calls",
        "worker 0",
        "worker 1",
    ]
    calls = [event for event in events if event["ph"] == "X" and event["tid"] == 1]
    assert [event["name"] for event in calls[4:8]] == [f"{label}: linear" for label in LABELS]
    assert calls[1]["dur"] == pytest.approx(profile.records[1].seconds * 1e6)


def test_labels_stay_text_in_the_roofline(profile, tmp_path):
    import matplotlib

    with matplotlib.rc_context({"svg.fonttype": "none"}):
        profile.draw_roofline(tmp_path / "roofline.svg")
    texts = set(ElementTree.parse(tmp_path / "roofline.svg").getroot().itertext())
    assert {f"{label}: linear" for label in LABELS} <= texts


def test_bad_input(profile, tmp_path):
    with pytest.raises(ValueError, match=r"save_trace: path is .*; expected a .json file"):
        profile.save_trace(tmp_path / "trace.txt")
    with pytest.raises(ValueError, match="no call did any arithmetic"):
        tilefuse.profile().draw_roofline(tmp_path / "empty.png")
    with pytest.raises(TypeError, match="text is a int"), profile.label(3):
        pass
    assert not any(tmp_path.iterdir())


def test_torch_profiler_names_each_call_once():
    model = tilefuse.optimize(llama(), verbose=False)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as found:
        tilefuse.rope(randn(2, 1, 4), torch.arange(2), randn(2))
        tilefuse.merge_attention([randn(2, 4).requires_grad_()], [randn(2)])
        with torch.no_grad():
            model(token_ids(1, 4))
    outermost = [
        e.name for e in found.events() if e.cpu_parent is None and e.name.startswith("tilefuse::")
    ]
    assert outermost[:2] == ["tilefuse::rope", "tilefuse::merge_attention"]
    assert any("layer" in name for name in outermost[2:])
