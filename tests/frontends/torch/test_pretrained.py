"""Pretrained models from Hugging Face, downloaded by name, give eager's results."""

import pytest
import torch

from tests.frontends.torch.comparing import compiled

transformers = pytest.importorskip("transformers")


@pytest.fixture(autouse=True)
def inference():
    with torch.no_grad():
        yield


def load(kind, name):
    try:
        return kind.from_pretrained(name)
    except OSError as error:
        pytest.skip(f"{name} cannot be downloaded: {error}")


def test_sentence_embeddings():
    name = "sentence-transformers/all-MiniLM-L6-v2"
    model, tokenizer = load(transformers.AutoModel, name), load(transformers.AutoTokenizer, name)
    sentences = ["A compiler fuses kernels.", "Short.", "Padding must not change what comes out."]
    batch = tokenizer(sentences, padding=True, return_tensors="pt")
    got, expected = compiled(model, freeze=True)(**batch), model(**batch)
    torch.testing.assert_close(got.to_tuple(), expected.to_tuple(), rtol=1e-4, atol=1e-4)


def test_text_generation():
    name = "distilbert/distilgpt2"
    model = load(transformers.AutoModelForCausalLM, name)
    prompt = load(transformers.AutoTokenizer, name)("The quickest way to", return_tensors="pt")

    def generate():
        settings = {"output_logits": True, "return_dict_in_generate": True, "do_sample": False}
        return model.generate(**prompt, max_new_tokens=12, pad_token_id=0, **settings)

    expected = generate()
    model.forward = compiled(model.forward)
    got = generate()
    assert torch.equal(got.sequences, expected.sequences)
    torch.testing.assert_close(got.logits, expected.logits, rtol=1e-4, atol=1e-3)


def test_image_classification():
    model = load(transformers.AutoModelForImageClassification, "microsoft/resnet-50")
    images = torch.randn(1, 3, 224, 224)
    got, expected = compiled(model, freeze=True)(images), model(images)
    torch.testing.assert_close(got.logits, expected.logits, rtol=1e-4, atol=1e-4)
