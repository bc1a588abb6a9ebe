"""A tiny target that knows a few answers by heart, and drafters for it, each trained only once.

A random target never ends a response, and a server then cuts its last block otherwise than `eval`.
"""

import os
import shutil

import torch
import transformers
from filelock import FileLock

from tests.trainer import tiny
from tests.trainer.helpers import llama_cpp

ANSWERS = {
    "Why?": "Because the tide came in before we were ready.",
    "Count.": "One, two, three, four, five, six and then seven.",
    "A fish?": "The herring swims in shoals of many thousands.",
    "Tea?": "Yes please, with milk but without any sugar.",
}
BLOCK_SIZE = 8
# More than any answer and a block, so that no block is cut.
MAX_TOKENS = 80
RECIPE = {
    "steps": 70,
    "lr": 3e-3,
    "batch_tokens": 320,
    "anchors": 48,
    "batches_per_step": 1,
    "held_out_rows": 0,
    "target_devices": "cpu",
}
SHAPE = {"block_size": BLOCK_SIZE, "drafter_layers": 2, "target_layer_ids": "0,2"}


def rows(path, prompts=ANSWERS):
    return tiny.write_rows(path, [{"prompt": p, "response": ANSWERS[p]} for p in prompts])


def tokens(prompt):
    """The length of the answer, with the token that ends it."""
    return len(ANSWERS[prompt]) + 1


def prompt_ids(prompt):
    messages = [{"role": "user", "content": prompt}]
    return tiny.tokenizer().apply_chat_template(messages, add_generation_prompt=True)["input_ids"]


def verifications_in_llama_cpp(target, drafter, scratch, prompts=ANSWERS):
    """Serve an export, check that the answers are the target's own, and count for each prompt."""
    model = llama_cpp.convert(target, scratch / "target.gguf")
    draft = llama_cpp.convert(drafter, scratch / "drafter.gguf", target)
    with llama_cpp.serve(model, draft, BLOCK_SIZE - 1) as server:
        answers = [server.chat(prompt, MAX_TOKENS) for prompt in prompts]
    texts = [answer["choices"][0]["message"]["content"] for answer in answers]
    assert texts == [ANSWERS[prompt] for prompt in prompts]
    # Each verification takes one whole block of drafts.
    return [answer["timings"]["draft_n"] / (BLOCK_SIZE - 1) for answer in answers]


class Models:
    """The folders of the target and its drafters, which all of pytest's workers share."""

    def __init__(self, tmp_path_factory):
        torch.set_num_threads(1)  # The conftest does this only for the tests of this folder.
        own = tmp_path_factory.getbasetemp()
        self._root = own.parent if "PYTEST_XDIST_WORKER" in os.environ else own
        self.target = self._once("target", _teach_target)

    def drafter(self, prompts=ANSWERS, **settings):
        """An export that has half learnt the answers, so that drafts are accepted and rejected."""

        def train(folder):
            data = rows(folder / "rows.jsonl", prompts)
            places = {"target": self.target, "data": data, "output": folder / "run"}
            assert tiny.command("train", **places, **RECIPE | SHAPE | settings) == 0

        name = "".join(filter(str.isalnum, str([*prompts, settings])))
        return self._once(name, train) / "run/drafter"

    def _once(self, name, build):
        folder = self._root / f"taught-{name}"
        with FileLock(f"{folder}.lock"):
            if not (folder / "done").exists():
                shutil.rmtree(folder, ignore_errors=True)
                folder.mkdir()
                build(folder)
                (folder / "done").touch()
        return folder


def _teach_target(folder):
    # llama.cpp needs a width of 272 for DFlash2's 16 candidates.
    shape = {"hidden_size": 288, "num_hidden_layers": 4, "initializer_range": 0.02}
    tiny.make_target(folder, "qwen3", tie_word_embeddings=False, **shape)
    model, words = transformers.AutoModelForCausalLM.from_pretrained(folder), tiny.tokenizer()
    pairs = [(prompt_ids(p), words.encode(a + words.eos_token)) for p, a in ANSWERS.items()]
    labels = torch.nn.utils.rnn.pad_sequence(
        [torch.tensor([-100] * len(prompt) + answer) for prompt, answer in pairs], True, -100
    )
    ids = torch.nn.utils.rnn.pad_sequence([torch.tensor(p + a) for p, a in pairs], True)
    optimizer = torch.optim.Adam(model.parameters(), 2e-3)
    for _ in range(400):
        loss = model(ids, labels=labels).loss
        # No one token can then have a loss near log 2, at which it might not be the argmax.
        if loss * (labels >= 0).sum() < 0.6:
            model.save_pretrained(folder)
            return
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    raise AssertionError(f"the target did not learn its answers: its loss is {loss}")
