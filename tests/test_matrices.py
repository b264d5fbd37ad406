"""Packed weights against plain products."""

from random import Random

import pytest
import torch
from support.reference import check_against_reference, make_engine
from support.tiny import make_model
from transformers import AutoModelForCausalLM

from outfold.engine.matrices import Matrix

pytestmark = pytest.mark.skipif(not Matrix(torch.ones(2, 2)).halved, reason="weights are packed on x86 only")


@pytest.mark.parametrize("published_in", [torch.bfloat16, torch.float16, torch.float32])
def test_products_and_gradients_have_all_of_float32_s_precision(published_in):
    random = Random(0)
    torch.manual_seed(0)
    for rows in (0, 1, 5, 14, 131):
        outputs, inputs = random.randrange(9, 700), random.randrange(9, 700)
        weight, bias = (0.02 * torch.randn(outputs, inputs)).to(published_in).float(), torch.randn(outputs)
        matrix, given = Matrix(weight, bias), torch.randn(rows, inputs, requires_grad=True)
        assert matrix.halved == (published_in != torch.float32)
        found, back = matrix(given), torch.randn(rows, outputs)
        assert torch.allclose(found.double(), given.double() @ weight.double().T + bias, rtol=0, atol=1e-5)
        found.backward(back)
        assert torch.allclose(given.grad.double(), back.double() @ weight.double(), rtol=0, atol=1e-5)


@pytest.mark.parametrize("scale", [2.0**-20, 2.0**20])
def test_a_weight_beyond_float16_s_range_is_kept_whole(scale):
    weight = scale * torch.randn(16, 16, generator=torch.Generator().manual_seed(0)).bfloat16().float()
    assert torch.equal(Matrix(weight.clone()).dense(), weight)


@pytest.mark.parametrize("architecture", ["qwen2", "gpt2"])
def test_a_model_published_in_16_bits_equals_the_reference(architecture, tmp_path):
    name = make_model(tmp_path / "whole", architecture)
    model = AutoModelForCausalLM.from_pretrained(name)
    for weight in model.parameters():
        weight.data = weight.data + torch.randn_like(weight) / 10  # biases start at zero, which would hide a mistake
    model.bfloat16().save_pretrained(name)
    engine = make_engine(name, device="cpu")
    assert all(layer.matrix.halved for layer in engine.tuning.layers.values())
    check_against_reference(name, engine, 1e-4, 1e-4)
