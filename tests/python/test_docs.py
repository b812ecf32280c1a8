"""The examples in the manual run, and its links and its table of operators are true."""

import re

import pytest

import tilefuse
from installed import PREFIX, ROOT, built, output_of

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def blocks_of(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def needs_a_model(page):
    return any("from_pretrained" in block for block in blocks_of(page, "python"))


def run_examples(page):
    names = {}
    for block in blocks_of(page, "python"):
        exec(compile(block, page.name, "exec"), names)


def pages_where(condition):
    return pytest.mark.parametrize("page", [*filter(condition, PAGES)], ids=lambda page: page.name)


@pages_where(lambda page: blocks_of(page, "python") and not needs_a_model(page))
def test_python_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "build").symlink_to(built("squared_relu.so").parent)
    run_examples(page)


@pages_where(lambda page: blocks_of(page, "cpp"))
def test_c_and_cpp_examples_compile_and_link(page, tmp_path):
    for language, compiler in (("c", ["cc"]), ("cpp", ["c++", "-std=c++20"])):
        for block in blocks_of(page, language):
            (source := tmp_path / f"example.{language}").write_text(block)
            library = (f"-I{PREFIX}/include", f"-L{PREFIX}/lib", "-ltilefuse", "-Wl,--no-undefined")
            output_of(*compiler, "-shared", "-fPIC", source, *library, cwd=tmp_path)


@each_page
def test_links_lead_somewhere(page):
    prose = re.sub(r"`+[^`]*`+", "", page.read_text())
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in (re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings)


def table_of_operators():
    def listed(op, names):
        return ", ".join(f"[{name}]" if name in op.optional else name for name in names)

    rows = [
        f"| `{op.name}` | {op.summary} | {listed(op, op.inputs)} | "
        f"{listed(op, op.outputs)} | {', '.join(op.attributes)} |"
        for op in tilefuse.operators().values()
        if op.is_built_in
    ]
    return "\n".join(
        ["| Operator | Does | Inputs | Outputs | Attributes |", "|---|---|---|---|---|", *rows]
    )


def test_the_reference_has_every_operator():
    text = (ROOT / "docs" / "reference.md").read_text()
    assert table_of_operators() in text
    assert all(
        f"tilefuse.{name}(" in text for name, op in tilefuse.operators().items() if op.is_built_in
    )
