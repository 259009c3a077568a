"""`einstream.torch.quantize_model`, and saving and loading what it gives."""

import copy
import pickle

import numpy as np
import pytest
import torch
import transformers
from benchmarks import language_model
from torch import nn

import einstream as es
from codes import relative_error
from einstream.torch import QuantizedLinear, load_model, quantize_model, save_model
from manual import GUIDES, follow, snippets


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def perceptron():
    return nn.Sequential(
        nn.Linear(288, 512), nn.GELU(), nn.Linear(512, 20, bias=False), nn.Tanh(), nn.Linear(20, 3)
    )


def llama():
    sizes = {"hidden_size": 96, "intermediate_size": 256, "num_attention_heads": 3}
    config = transformers.LlamaConfig(
        vocab_size=300, num_hidden_layers=2, tie_word_embeddings=True, **sizes
    )
    return transformers.LlamaForCausalLM(config).eval()


def gpt2():
    config = transformers.GPT2Config(vocab_size=300, n_embd=96, n_layer=2, n_head=3)
    return transformers.GPT2LMHeadModel(config).eval()


def error(got, exact):
    return relative_error(got.detach().float(), exact.detach().float())


def quantized_names(model):
    return [name for name, layer in model.named_modules() if isinstance(layer, QuantizedLinear)]


@pytest.mark.parametrize(
    "options",
    [
        {"bits": 3},
        {},
        {"bits": 7.5},
        {"bits": 8},
        {"format": "int4"},
        {"format": "nf4"},
        {"rtol": 0.02},
    ],
    ids=str,
)
@pytest.mark.parametrize(("precision", "most"), [(None, 1e-5), ("int8", 0.03)])
def test_a_model_computes_what_its_decoded_weights_give(options, precision, most):
    decoded = perceptron()
    model = quantize_model(copy.deepcopy(decoded), precision=precision, **options)
    assert quantized_names(model) == ["0", "2", "4"]
    for at in (0, 2, 4):
        assert error(model[at].weight, decoded[at].weight) < 0.25
        decoded[at].weight.data = model[at].weight
    for shape in [(288,), (1, 288), (2, 150, 288), (0, 288)]:
        x = torch.randn(shape)
        with torch.no_grad():
            assert model(x).shape == decoded(x).shape
            assert error(model(x), decoded(x)) <= most


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_the_type_of_the_model_is_kept(dtype):
    exact, x = perceptron().to(dtype), torch.randn(288, 5).to(dtype).T
    got = quantize_model(copy.deepcopy(exact), bits=8)(x)
    assert got.dtype == dtype
    assert error(got, exact(x)) < 0.03


def test_hooks_stay_and_can_be_removed():
    model, x = perceptron(), torch.randn(2, 288)
    handle = model[4].register_forward_hook(lambda layer, inputs, output: 10 * output)
    hooked = quantize_model(model)(x)
    handle.remove()
    assert torch.equal(hooked, 10 * model(x))


def test_embeddings_that_were_tied_to_a_quantized_head_load_exactly():
    sizes = {"d_model": 64, "d_ff": 128, "num_layers": 1, "num_heads": 2, "vocab_size": 100}
    model, fresh = (
        transformers.T5ForConditionalGeneration(transformers.T5Config(**sizes)) for _ in range(2)
    )
    quantize_model(model).save_pretrained("hub")
    assert torch.equal(
        load_model(fresh, "hub/model.safetensors").shared.weight, model.shared.weight
    )


def test_gradients_reach_the_input():
    layer = quantize_model(nn.Linear(128, 40))
    x, cotangent = torch.randn(2, 3, 128, requires_grad=True), torch.randn(2, 3, 40)
    layer(x).backward(cotangent)
    assert error(x.grad, cotangent @ layer.weight) < 1e-5


@pytest.mark.parametrize("options", [{}, {"bits": 8}, {"format": "int4"}], ids=str)
@pytest.mark.parametrize("n", [100, 256])
def test_batches_lower_the_error_of_the_output(options, n):
    layer = nn.Linear(n, 100, bias=False)
    mixing = torch.linalg.qr(torch.randn(n, n))[0] / torch.arange(1, n + 1)[:, None]
    first, second, third, unseen = torch.randn(4, 1000, n) @ mixing
    plain, calibrated = (
        quantize_model(copy.deepcopy(layer), batches=batches, precision=None, **options)
        for batches in (None, iter([first, (second,), {"input": third}]))
    )
    assert error(calibrated(unseen), layer(unseen)) < 0.5 * error(plain(unseen), layer(unseen))


def test_skipped_layers_and_those_read_for_their_weights_still_work():
    model = quantize_model(llama(), skip=["lm_head", "layers.0", "[qkv]_proj"])
    leaves = ["self_attn.o_proj", "mlp.gate_proj", "mlp.up_proj", "mlp.down_proj"]
    assert quantized_names(model) == [f"model.layers.1.{leaf}" for leaf in leaves]
    # Without gradients, this module goes round its layers' `forward`.
    exact = nn.TransformerEncoderLayer(64, 4, 128, batch_first=True).eval().half()
    x = torch.randn(2, 9, 64).half()
    with torch.no_grad():
        assert 0 < error(quantize_model(copy.deepcopy(exact), bits=8)(x), exact(x)) < 0.01


@pytest.mark.parametrize("make", [llama, gpt2])
@pytest.mark.parametrize("bits", [4.5, 8])
def test_saving_and_loading_keep_every_bit(make, bits):
    exact, tokens = make(), torch.randint(300, (2, 50))
    model = quantize_model(copy.deepcopy(exact), bits=bits, batches=[tokens])
    expected = model(tokens).logits
    assert 0 < error(expected, exact(tokens).logits) < 3 / 2**bits + 0.02
    save_model(model, "q.safetensors")
    by_state = quantize_model(make(), bits=3)
    by_state.load_state_dict(model.state_dict())
    others = [load_model(make(), "q.safetensors"), by_state, copy.deepcopy(model)]
    for other in [*others, pickle.loads(pickle.dumps(model))]:
        assert quantized_names(other) == quantized_names(model)
        assert torch.equal(other(tokens).logits, expected)
    name = quantized_names(model)[0]
    stored = es.open("q.safetensors", f"{name}.weight")
    np.testing.assert_array_equal(stored.dequantize(), model.get_submodule(name).weight)


@pytest.mark.parametrize("make", [llama, gpt2])
def test_a_folder_that_was_quantized_whole_loads(make):
    exact, tokens = make(), torch.randint(300, (2, 20))
    exact.save_pretrained("hub")
    es.Quantizer("int8", per="block:32").write_model("hub", "q.safetensors")
    model = load_model(make(), "q.safetensors")
    assert quantized_names(model) == quantized_names(quantize_model(make(), bits=8))
    assert error(model(tokens).logits, exact(tokens).logits) < 0.03


@pytest.mark.parametrize(
    "text", [own for own in snippets("python") if "einstream.torch" in own.values[0]]
)
def test_the_manual(text):
    names = {"model": llama(), "fresh_model": llama(), "batches": [torch.randint(300, (2, 50))]}
    exec(text, names)  # noqa: S102
    assert len(quantized_names(names["model"])) == 14


@pytest.mark.usefixtures("smollm2")
def test_the_guide_runs_as_pasted():
    follow(GUIDES / "models.md")


def test_mistakes_are_named_and_leave_the_model_alone():
    model = perceptron()
    for options, cause in [
        ({"skip": ["head"]}, "no linear layer"),
        ({"batches": torch.ones(2, 288)}, "into a list"),
        ({"batches": [torch.full((2, 288), torch.inf)]}, "not finite"),
        ({"batches": iter([])}, "empty"),
        ({"precision": "bf16"}, "precision"),
        ({"format": "int5"}, "int5"),
        ({"bits": 0.1}, "bits"),
    ]:
        with pytest.raises(es.Error, match=cause):
            quantize_model(model, **options)
    assert quantized_names(model) == []
    save_model(quantize_model(model), "q.safetensors")
    with pytest.raises(es.Error, match="quantized already"):
        quantize_model(model, bits=2)
    with pytest.raises(es.Error, match="another model"):
        load_model(llama(), "q.safetensors")
    narrower = perceptron()
    narrower[4].bias.data = torch.ones(2)
    for other, path, cause in [
        (narrower, "q.safetensors", "4.bias"),
        (perceptron(), ".", "folder"),
        (perceptron().to("meta"), "q.safetensors", "CPU"),
    ]:
        with pytest.raises(es.Error, match=cause):
            load_model(other, path)
        assert quantized_names(other) == []
    for features in (1, 287):
        with pytest.raises(es.Error, match="288 features"):
            model(torch.ones(2, features))


def test_smollm2_writes_the_same_text_in_int8(smollm2):
    exact = transformers.AutoModelForCausalLM.from_pretrained(smollm2, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(smollm2)
    tokens = tokenizer(language_model.texts()[1][:1200], return_tensors="pt").input_ids
    prompt = tokenizer("One, two, three, four,", return_tensors="pt")
    with torch.no_grad():
        p = exact(tokens).logits.log_softmax(-1)
        text = exact.generate(**prompt, max_new_tokens=6, do_sample=False)
        model = quantize_model(exact, bits=8)
        q = model(tokens).logits.log_softmax(-1)
        assert torch.equal(model.generate(**prompt, max_new_tokens=6, do_sample=False), text)
    assert 0 < (p.exp() * (p - q)).sum(-1).mean() < 0.02
