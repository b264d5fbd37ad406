"""Whole rounds on each family of models, and what is peculiar to Qwen3.5. test_engine.py has the plain references."""

from itertools import pairwise
from random import Random

import pytest
import torch
from peft import AutoPeftModelForCausalLM, PeftModel
from safetensors.torch import load_file, save_file
from support.reference import (
    Steps,
    check_against_reference,
    check_traces,
    make_engine,
    random_adapter,
    reference_log_probs,
    sample,
)
from support.scripted import Always, scripted_agent
from support.tiny import ARCHITECTURES, SIZES, THINKING_TEMPLATE, make_model, make_multimodal_qwen, make_tokenizer
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

import outfold
from outfold.agents.chat import Chat
from outfold.agents.episode import Action, Solve
from outfold.engine import recurrent
from outfold.engine.peft_files import merge_into
from outfold.engine.trace import Choice, Pick, Trace
from outfold.errors import UserError
from outfold.records import Passage
from outfold.runs import Run

ONE_ROUND = {"rounds": 1, "probe_questions": 0, "warm.updates": 0, "admission.questions": 4, "solver.updates": 1}
FERRY = Always(Passage("ferry", "Ferry", "The ferry is called Kittiwake."))
MAMBAS = {
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 1, "use_mamba_kernels": False},
    "falcon_h1": {"mamba_d_ssm": 32, "mamba_n_heads": 4, "mamba_d_state": 8, "mamba_chunk_size": 16},
    "mamba": {"state_size": 4},
}


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return make_multimodal_qwen(tmp_path_factory.mktemp("qwen"))


@pytest.fixture(scope="module")
def qwen_run(qwen, train_tiny, tmp_path_factory):
    longer = {"admission.questions": 10, "solver.updates": 3}  # so that the solver earns an advantage
    train_tiny(out := tmp_path_factory.mktemp("run"), model=qwen, settings=ONE_ROUND | longer)
    return out


def assert_trained(run):
    assert Run(run).checkpoints[-1] == "round-1"
    assert any(Run(run).results(role)[0]["gradient_norm"] for role in ("proposer", "solver"))


@pytest.mark.parametrize("architecture", ["qwen2", "qwen3", "mistral"])  # every other test trains Llama
def test_a_whole_round_runs(architecture, train_tiny, tmp_path):
    train_tiny(tmp_path / "run", model=make_model(tmp_path / "model", architecture), settings=ONE_ROUND)
    assert_trained(tmp_path / "run")


def test_a_whole_round_runs_on_qwen_and_adapts_its_recurrent_layers(qwen_run):
    assert_trained(qwen_run)
    weights = load_file(Run(qwen_run).checkpoint_path("round-1"))
    changed = {key.split(".")[-3] for key, weight in weights.items() if "lora_B" in key and weight.any()}
    assert changed > {"in_proj_qkv", "in_proj_z", "in_proj_a", "in_proj_b", "out_proj", "q_proj"}


def test_the_multimodal_checkpoint_equals_the_reference(qwen):
    engine = make_engine(qwen)
    assert engine.end_tokens == {0, 1}  # the configuration's and the tokenizer's differ
    check_against_reference(qwen, engine, 1e-3, 1e-3)


@pytest.mark.parametrize("architecture", MAMBAS)
def test_a_model_with_mamba_layers_equals_the_reference(architecture, tmp_path, monkeypatch):
    monkeypatch.setitem(ARCHITECTURES, architecture, SIZES | MAMBAS[architecture])
    model = make_model(tmp_path, architecture)
    check_against_reference(model, make_engine(model, micro_batch_tokens=20), 1e-3, 1e-3)


@pytest.mark.parametrize(
    ("architecture", "sizes", "cause"),
    [
        ("bart", {"d_model": 32, "decoder_layers": 1, "decoder_ffn_dim": 48, "init_std": 0.2}, "probabilities"),
        ("bert", SIZES, "cached and padded batches"),
        ("falcon", {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4}, "no plain linear layer"),
    ],
)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_model_that_would_run_wrongly_is_refused(architecture, sizes, cause, dtype, tmp_path, monkeypatch):
    monkeypatch.setitem(ARCHITECTURES, architecture, sizes)
    with pytest.raises(UserError, match=cause):
        make_engine(make_model(tmp_path, architecture), dtype=dtype)


def test_a_checkpoint_that_lacks_weights_is_refused(tmp_path):
    name, path = make_model(tmp_path), tmp_path / "model.safetensors"
    save_file({key.replace("mlp", "other"): weight for key, weight in load_file(path).items()}, path)
    with pytest.raises(UserError, match="lacks 6 of the model's weights"):
        make_engine(name)


@pytest.mark.filterwarnings("ignore:Found unexpected adapter keys")  # the names for the other kind of model
@pytest.mark.parametrize("loaded_as", ["text model", "whole checkpoint", "merged"])
def test_qwen_s_export_gives_the_solver_s_probabilities(qwen, qwen_run, tmp_path, loaded_as):
    outfold.export(qwen_run, tmp_path, merge=loaded_as == "merged")
    if loaded_as == "whole checkpoint":
        model = PeftModel.from_pretrained(AutoModelForImageTextToText.from_pretrained(qwen), tmp_path)
    else:
        model = (AutoModelForCausalLM if loaded_as == "merged" else AutoPeftModelForCausalLM).from_pretrained(tmp_path)
    solver = outfold.Solver(qwen_run)
    trace = sample(solver.agent.engine, solver.adapter())[0][0]
    found = [pick.logprob for pick in trace.picks]
    assert found == pytest.approx(reference_log_probs(model, trace).tolist(), abs=1e-3)
    base = AutoModelForCausalLM.from_pretrained(qwen)
    assert found != pytest.approx(reference_log_probs(base, trace).tolist(), abs=1e-2)


@pytest.mark.parametrize("architecture", ["gpt2", "laguna"])  # transposed weights, and names that PEFT misreads
def test_a_merged_model_gives_the_adapter_s_probabilities(architecture, tmp_path, monkeypatch):
    experts = {"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 8}
    monkeypatch.setitem(ARCHITECTURES, "laguna", SIZES | experts | {"shared_expert_intermediate_size": 8})
    name = make_model(tmp_path, architecture)
    engine, model = make_engine(name), AutoModelForCausalLM.from_pretrained(name)
    adapter = random_adapter(engine)
    merge_into(model, {key: weight.cpu() for key, weight in adapter.named_weights().items()})
    trace = sample(engine, adapter)[0][0]
    assert [pick.logprob for pick in trace.picks] == pytest.approx(reference_log_probs(model, trace).tolist(), abs=1e-3)


def test_a_thought_that_the_template_opens_is_kept_and_never_acted_on():
    turns = ["<answer>no</answer>?\n</think>\n\n<search>ferry</search>", "so\n</think>\n\n<answer>Kittiwake</answer>"]
    agent = scripted_agent(make_tokenizer(THINKING_TEMPLATE), turns, FERRY)
    ((episode,),) = agent.run(None, [Solve("Which ferry?")])
    assert episode.actions == [Action(query="ferry", reasoned=True), Action(answer="Kittiwake", reasoned=True)]
    assert all(b[: len(a)] == a for a, b in pairwise([*agent.engine.seen, episode.trace.ids]))
    assert f"assistant\n<think>\n{turns[0]}<|im_end|>\n<|im_start|>user\n" in agent.chat.decode(episode.trace.ids)
    assert agent.demonstrate(Solve("Which ferry?"), episode.actions, FERRY).answer == "Kittiwake"


def test_guided_decoding_starts_after_an_empty_thought():
    chat = Chat(make_tokenizer(THINKING_TEMPLATE), frozenset([1]), thinking=False)
    assert chat.decode(chat.before_reply).endswith("assistant\n<think>\n\n</think>\n\n")
    assert not chat.opens_thought


@pytest.mark.parametrize("seed", range(6))
def test_qwen_s_state_is_forked_rightly_in_any_tree(qwen, seed, monkeypatch):
    """Prompts of few different tokens branch often, repeat each other, and end inside one another."""
    random = Random(seed)
    monkeypatch.setattr(recurrent, "CALL_TOKENS", random.choice([0, 128]))
    engine = make_engine(qwen, micro_batch_tokens=random.choice([5, 40, 1000]))
    adapter, narrow = random_adapter(engine), Choice(frozenset([5, 6]))
    prompts = [random.choices([5, 6], k=random.choice([1, 2, 3, 9, 70])) for _ in range(6)]
    groups = [[Trace(list(prompt)) for _ in range(random.randint(1, 3))] for prompt in prompts]
    traces = [trace for group in groups for trace in group]
    session = engine.session(adapter, groups, range(len(traces)))
    for playing in (range(len(traces)), random.sample(range(len(traces)), 4), range(len(traces))):
        session.generate({at: Steps([narrow] * random.randint(1, 3), draft=[5, 6]) for at in playing})
        for trace in traces:
            trace.ids += random.choices([5, 6], k=random.choice([0, 1, 2, 20]))
    weighted = [[(trace, random.uniform(-1, 1)) for trace in group] for group in groups]
    check_traces(qwen, engine, adapter, weighted, 1e-3, 1e-3)


def test_qwen_s_recurrent_layers_read_a_shared_prompt_once(qwen):
    engine, shapes = make_engine(qwen), []
    engine.body.layers[0].linear_attn.in_proj_qkv.register_forward_hook(lambda _, x, __: shapes.append(x[0].shape[:2]))
    sample(engine, None)
    assert shapes[:2] == [(1, 15), (3, 17)]


def test_the_plain_path_reads_equal_prompts_once_and_forks_their_state(tmp_path):
    engine, shapes = make_engine(make_model(tmp_path, "lfm2")), []
    engine.body.get_input_embeddings().register_forward_hook(lambda _, inputs, __: shapes.append(inputs[0].shape))
    sample(engine, None)
    assert shapes[:2] == [(3, 32), (9, 1)]


def test_qwen_s_vocabulary_never_makes_full_logits(tmp_path):
    engine = make_engine(make_multimodal_qwen(tmp_path, vocab_size=248_320, hidden_size=8), device="cpu")
    trace = Trace([2 + at for at in range(400)], [Pick(at, None, 0.0) for at in range(200, 400)])
    with torch.profiler.profile(profile_memory=True, acc_events=True) as profile:
        assert engine.update(engine.new_adapter(), [[(trace, 1.0)]], 0.1, 1.0).applied
    rows = max(event.self_cpu_memory_usage for event in profile.events()) / (4 * 248_320)  # in the largest allocation
    assert 1 < rows < len(trace.picks) / 2
