"""Published models, as users load them. Each is downloaded, and skipped if it cannot be."""

import copy
import math

import numpy as np
import pytest
import sentence_transformers
import torch
import transformers
from PIL import Image

import tilefuse
from support import assert_close, assert_same_bits
from tiny_models import operators_of

pytestmark = pytest.mark.filterwarnings("error::tilefuse.FallbackWarning")

TEXTS = [
    "Cats sleep.",
    "The committee met on Tuesday to discuss how the harbour could be dredged before winter.",
    "Ein Satz auf Deutsch, mit Umlauten: äöü.",
    "Why is the sky blue?",
]


@pytest.fixture(autouse=True)
def _no_grad():
    with torch.no_grad():
        yield


def pair(load, *arguments, **options):
    try:
        stock = load(*arguments, **options)
    except OSError as error:
        pytest.skip(f"cannot be downloaded: {error}")
    ours = copy.deepcopy(stock)
    tilefuse.optimize(ours if isinstance(ours, torch.nn.Module) else ours.model, verbose=False)
    return stock, ours


def test_gpt2():
    stock, ours = pair(transformers.pipeline, "text-generation", "openai-community/gpt2")
    options = {"max_new_tokens": 20, "do_sample": False}
    assert ours(TEXTS[1], **options, num_beams=2) == stock(TEXTS[1], **options, num_beams=2)
    prompts = [stock.tokenizer.encode(text) for text in TEXTS]
    expected = [stock.model.generate(torch.tensor([p]), **options)[0, len(p) :] for p in prompts]
    assert tilefuse.generate(ours.model, prompts, **options) == [e.tolist() for e in expected]


@pytest.mark.parametrize("name", ["sentence-transformers/all-MiniLM-L6-v2", "intfloat/e5-small-v2"])
def test_embeddings(name):
    stock, ours = pair(sentence_transformers.SentenceTransformer, name, device="cpu")
    expected = stock.encode(TEXTS, convert_to_tensor=True)
    assert "without padding" in str(tilefuse.report(ours))
    assert_close(ours.encode(TEXTS, convert_to_tensor=True), expected, stages=2)
    tilefuse.optimize(ours, quantize="w8a8", verbose=False)
    assert (
        torch.cosine_similarity(ours.encode(TEXTS, convert_to_tensor=True), expected).min() > 0.998
    )


def test_a_cross_encoder():
    name = "cross-encoder/ms-marco-MiniLM-L6-v2"
    stock, ours = pair(sentence_transformers.CrossEncoder, name, device="cpu")
    pairs = [("When did the committee meet?", text) for text in TEXTS]
    assert operators_of(lambda: ours.predict(pairs)).count("qkv") == 6
    assert_close(*(torch.tensor(one.predict(pairs)) for one in (ours, stock)), stages=2)


def test_whisper():
    name = "openai/whisper-tiny"
    stock, ours = pair(transformers.AutoModelForSpeechSeq2Seq.from_pretrained, name)
    seconds = np.arange(32000) / 16000
    chirp = np.sin(2 * math.pi * 300 * seconds * (1 + seconds)).astype(np.float32)
    extract = transformers.AutoFeatureExtractor.from_pretrained(name)
    features = extract(chirp, sampling_rate=16000, return_tensors="pt").input_features
    expected, found = (m.generate(features, max_new_tokens=8, language="en") for m in (stock, ours))
    assert_same_bits(found, expected)
    assert_close(*(m(features, decoder_input_ids=found).logits for m in (ours, stock)), stages=10)


def test_t5():
    name = "google-t5/t5-small"
    stock, ours = pair(transformers.AutoModelForSeq2SeqLM.from_pretrained, name)
    tasks = [f"translate English to French: {text}" for text in TEXTS]
    batch = transformers.AutoTokenizer.from_pretrained(name)(
        tasks, padding=True, return_tensors="pt"
    )
    expected, found = (model.generate(**batch, max_new_tokens=20) for model in (stock, ours))
    assert_same_bits(found, expected)
    assert_close(*(m(**batch, decoder_input_ids=found).logits for m in (ours, stock)), stages=2)


def test_vit():
    name = "google/vit-base-patch16-224"
    stock, ours = pair(transformers.pipeline, "image-classification", name)
    picture = Image.radial_gradient("L").convert("RGB")
    expected, found = stock(picture), ours(picture)
    assert [guess["label"] for guess in found] == [guess["label"] for guess in expected]
    assert [guess["score"] for guess in found] == pytest.approx(
        [g["score"] for g in expected], 1e-4
    )
