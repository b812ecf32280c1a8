"""The examples that need a published model: the manual's, and the one in C++."""

import pytest
import torch
import transformers
from huggingface_hub import snapshot_download

from installed import built, output_of
from test_docs import needs_a_model, pages_where, run_examples

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(scope="module")
def folder():
    try:
        return snapshot_download(
            MODEL, allow_patterns=["config.json", "tokenizer*.json", "model.safetensors"]
        )
    except OSError as error:
        pytest.skip(f"cannot be downloaded: {error}")


@pages_where(needs_a_model)
def test_the_manuals_examples_run(page, folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_examples(page)


@pytest.mark.parametrize(
    "prompt", ["The capital of France is", 'In 1969,  they\'d said: "Grüße!"\n\nThen']
)
def test_decoding_from_cpp_gives_transformers_text(folder, prompt):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    ids = tokenizer(prompt, return_tensors="pt").input_ids
    new = model.generate(ids, max_new_tokens=20, do_sample=False)[0, ids.shape[1] :]
    assert (
        output_of(built("decode"), folder, prompt, "20")
        == tokenizer.decode(new, skip_special_tokens=True).strip()
    )
