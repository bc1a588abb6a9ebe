import json
import random

import pytest
import torch

from tests.trainer import tiny
from trainer.checkpoint.hf_format import load_drafter
from trainer.cli import main
from trainer.data.rows import parse_row
from trainer.target.generation import generate
from trainer.target.loading import Target
from trainer.target.proposer import Proposer
from trainer.target.sampling import Sampler
from trainer.target.speculative import speculate

# At this temperature the tiny target accepts about a fifth of the drafts.
TEMPERATURE = 0.35
# Chi-squared with three degrees of freedom passes this once in a thousand seeds.
LIMIT = 16.3


@pytest.fixture(scope="module")
def pair(trained):
    made = trained("llama")
    target = Target(str(made.target), torch.float32)
    prompts = [target.prompt_ids(parse_row({"prompt": text}, "")) for text in tiny.PROMPTS]
    return target.model, load_drafter(made.drafter), prompts


@pytest.fixture
def drafts(monkeypatch):
    """Each block's drafts, as they are proposed."""
    blocks, propose = [], Proposer.propose

    def recorded(*arguments):
        block = propose(*arguments)
        blocks.append(block[1:].tolist())
        return block

    monkeypatch.setattr(Proposer, "propose", recorded)
    return blocks


def chi_squared(pair, drafts, sampler_class):
    """Compare with the target's probabilities how often a token is the draft, the likeliest other
    token, the next one, or any other."""
    model, drafter, prompts = pair
    seen, expected = torch.zeros(4), torch.zeros(4)
    for row in range(300):
        prompt = prompts[row % len(prompts)]
        drafts.clear()
        decoded = speculate(model, drafter, prompt, [], 4, sampler_class(TEMPERATURE, 0, row))
        offered = [x for block, n in zip(drafts, decoded.gains, strict=True) for x in block[:n]]
        logits = model(torch.tensor([prompt + decoded.tokens])).logits[0, len(prompt) : -1]
        chances = (logits / TEMPERATURE).softmax(-1)
        order = chances.scatter(1, torch.tensor(offered)[:, None], 2).argsort(descending=True)
        kinds = order.argsort().clamp(max=3)
        seen += kinds[range(3), decoded.tokens[1:]].bincount(minlength=4)
        expected += kinds.flatten().bincount(chances.flatten())
    assert expected.min() > 20
    return float(((seen - expected) ** 2 / expected).sum())


def test_speculative_sampling_keeps_the_targets_distribution(pair, drafts):
    assert chi_squared(pair, drafts, Sampler) < LIMIT


def test_a_rule_that_may_draw_a_refused_draft_again_does_not(pair, drafts):
    chance = random.Random(0)

    class Wrong(Sampler):
        def choose(self, logits, position):
            own = super().choose(logits, position)
            for slot, draft in enumerate(drafts[-1] if position else ()):
                if chance.random() < (logits[slot] / TEMPERATURE).softmax(-1)[draft]:
                    own[slot] = draft
            return own

    assert chi_squared(pair, drafts, Wrong) > LIMIT


def test_a_response_is_the_same_with_a_drafter_and_in_a_batch(pair):
    model, drafter, prompts = pair
    samplers = [Sampler(TEMPERATURE, 7, row) for row in range(len(prompts))]
    # A stop token that ends the rows at different times, so that the batch shrinks.
    stops = [generate(model, prompts[:1], [], 3, samplers[:1])[0][-1]]
    together = generate(model, prompts, stops, 12, samplers)
    assert len(set(map(len, together))) > 1
    assert together != generate(model, prompts, stops, 12)
    for prompt, sampler, tokens in zip(prompts, samplers, together, strict=True):
        assert speculate(model, drafter, prompt, stops, 12, sampler).tokens == tokens


def test_prepare_samples_repeated_prompts_apart_and_a_rerun_continues(trained, tmp_path, capsys):
    data = tiny.write_rows(tmp_path / "prompts.jsonl", [{"prompt": "Say it."}] * 6)
    output = tmp_path / "responses.jsonl"
    command = ["prepare", "--target", str(trained("llama").target), "--data", str(data)]
    command += ["--output", str(output), "--max-new-tokens", "8", "--temperature", "1"]
    assert main([*command, "--prepare-batch-size", "1"]) == 0
    whole = output.read_text()
    lines = whole.splitlines(keepends=True)
    assert len({json.loads(line)["messages"][-1]["content"] for line in lines}) == 6

    output.write_text("".join(lines[:3]))
    assert main(command) == 0
    assert output.read_text() == whole
    assert main([*command, "--seed", "1"]) == 2
    assert "--temperature and --seed" in capsys.readouterr().err
    assert output.read_text() == whole


def test_eval_at_a_temperature_is_lossless_and_accepts_fewer_drafts(trained, capsys):
    made, results = trained("llama"), []
    command = ["eval", "--target", str(made.target), "--drafter", str(made.drafter)]
    command += ["--data", str(made.data), "--max-new-tokens", "12", "--json"]
    for flags in ([], ["--temperature", "1"]):
        capsys.readouterr()
        assert main([*command, *flags]) == 0
        results.append(json.loads(capsys.readouterr().out))
    greedy, sampled = results
    assert sampled["lossless"]
    assert sampled["acceptance_length"] < greedy["acceptance_length"]
