"""Awkward uses of each framework. One script's cases share its imports, which are slow."""

import math

import pytest

from tests.frameworks.jobs import OFFLINE
from tests.rig.facts import Receiver

# Each `@case` runs in a fork, whose connection is its own and starts with the case's name.
PRELUDE = """
import os, sys, traceback, torch
torch.set_num_threads(1)
def case(function):
    if os.fork() == 0:
        try:
            from _dflashctl_hook.outbox import outbox
            outbox.activity(function.__name__)
            function()
            outbox.flush(60)
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    assert os.wait()[1] == 0
def as_on_a_gpu():
    from _dflashctl_hook.frameworks import metrics
    read = metrics.number
    metrics.number = lambda value: None if torch.is_tensor(value) else read(value)
"""
PYTORCH = """
import torch._dynamo, wandb
from torch.utils.tensorboard import SummaryWriter
def make(kind=torch.optim.SGD):
    weight = torch.nn.Parameter(torch.ones(1))
    weight.grad = torch.ones(1)
    return kind([weight], lr=0.1)

@case
def two_optimizers():
    first, second = make(), make()
    for _ in range(7):
        first.step(), second.step()
@case
def wrapped_optimizer():
    class Lookahead(torch.optim.Optimizer):
        def step(self):
            inner.step(), inner.step()
    inner, outer = make(), make(lambda weights, lr: Lookahead(weights, {}))
    for _ in range(7):
        outer.step()
@case
def subclass():
    class Clipped(torch.optim.SGD):
        def step(self):
            super().step()
    make()
    optimizer = make(Clipped)
    for _ in range(7):
        optimizer.step()
@case
def loss_scaler():
    optimizer, scaler = make(), torch.amp.GradScaler("cpu")
    for step in range(7):
        optimizer.zero_grad()
        scaler.scale(optimizer.param_groups[0]["params"][0] * (1e39 if step < 3 else 1)).backward()
        scaler.step(optimizer), scaler.update()
    assert scaler.get_scale() == 2**13
@case
def resumed():
    earlier, optimizer = make(torch.optim.AdamW), make(torch.optim.AdamW)
    torch.optim.AdamW.step.__wrapped__(earlier)
    next(iter(earlier.state.values()))["step"].fill_(5)
    optimizer.load_state_dict(earlier.state_dict())
    optimizer.step(), optimizer.step()
@case
def evaluation():
    list(torch.utils.data.DataLoader(range(4), num_workers=1))
@case
def tensorboard():
    train, val = SummaryWriter("runs/train"), SummaryWriter("runs/val")
    for step in range(1, 8):
        train.add_scalar("aux_loss", 9.0, step)
        train.add_scalar("loss", torch.tensor(0.1), step, new_style=step == 2)
        train.add_scalar("speed", 3, step * 1000)
        train.add_scalars("norm", {"weights": 1, "gradients": 2}, step)
        train.add_text("note", "text", step)
    train.add_scalar("loss", 0.2, 1)
    val.add_scalar("loss", 0.3, 99)
@case
def wandb_without_a_step():
    wandb.init(mode="offline")
    for step in range(3):
        wandb.log({"loss": 0.5, "eval": {"acc": 1}, "note": "text"})
    wandb.finish(), wandb.teardown()
@case
def two_trackers():
    run, writer = wandb.init(mode="offline"), SummaryWriter("runs/both")
    for step in range(1, 4):
        run.log({"iter": step, "train/loss": 0.1})
        writer.add_scalar("train/loss", 0.1, step)
    run.finish(), wandb.teardown()
@case
def tensors_on_a_device():
    from _dflashctl_hook.frameworks import metrics
    logged = {"cpu": torch.ones(()).requires_grad_(), "device": torch.ones((), device="meta")}
    assert metrics.numbers(logged) == {"cpu": 1.0}
"""
COMPILED = """
import json, torch
from torch._dynamo.utils import counters
graphs = []
def backend(graph, _inputs):
    graphs.append(graph.code)
    return graph
class Plain(torch.optim.Optimizer):
    def step(self):
        self.param_groups[0]["params"][0].data.mul_(0.5)
model = torch.nn.Linear(2, 1)
adam, plain = torch.optim.AdamW(model.parameters()), Plain(model.parameters(), {})
batches = iter(torch.utils.data.DataLoader(torch.ones(7, 2)))
@torch.compile(backend=backend)
def train():
    model(next(batches)).sum().backward()
    adam.step()
for _ in range(7):
    train()
step = torch.compile(lambda: plain.step(), backend=backend, fullgraph=True)
for _ in range(4):
    step()
print(json.dumps([graphs, counters["frames"], sum(counters["graph_break"].values())]))
"""
LIGHTNING = """
import pytorch_lightning as pl
class Model(pl.LightningModule):
    def __init__(self, **options):
        super().__init__()
        self.layer, self.options = torch.nn.Linear(1, 1), options
    def training_step(self, batch):
        loss = self.layer(batch).sum() * 0 + 2
        if self.options:
            self.log("loss", loss, **self.options)
        return loss
    def validation_step(self, batch):
        self.log("loss", 3.0)
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())
def fit(model, checkpoint=None, **options):
    batches = torch.utils.data.DataLoader(torch.ones(4, 1))
    trainer = pl.Trainer(**{"max_epochs": 1, "log_every_n_steps": 2, **options})
    trainer.fit(model, batches, batches, ckpt_path=checkpoint)
    return trainer

@case
def nothing_logged():
    fit(Model(), logger=False, accumulate_grad_batches=2).save_checkpoint("saved.ckpt")
    assert b"dflashctl" not in open("saved.ckpt", "rb").read()
@case
def resumed():
    fit(Model(), "saved.ckpt", max_epochs=2, logger=False, accumulate_grad_batches=2)
@case
def gpu_with_a_logger():
    as_on_a_gpu(), fit(Model(on_step=True), logger=pl.loggers.CSVLogger("."))
@case
def gpu_with_a_bar():
    as_on_a_gpu(), fit(Model(prog_bar=True, on_epoch=True), logger=False)
@case
def saves_on_exception():
    fit(Model(), logger=False, callbacks=[pl.callbacks.ModelCheckpoint(save_on_exception=True)])
@case
def own_on_exception():
    class Saver(pl.Callback):
        def on_exception(self, trainer, *_):
            trainer.save_checkpoint("last.ckpt")
    fit(Model(), logger=False, callbacks=[Saver()])
"""
HF_TRAINER = """
import signal, threading
from transformers import Trainer, TrainerCallback, TrainingArguments
class Model(torch.nn.Linear):
    calls = 0
    def forward(self, x, labels=None):
        self.calls += 1
        loss = super().forward(x).sum() * 0 + 2
        return {"loss": loss * float("nan") if self.calls in self.bad else loss}
def train(bad=(), callbacks=(), **options):
    model, rows = Model(1, 1), [{"x": torch.ones(1)}] * 8
    model.bad = bad
    arguments = TrainingArguments("out", max_steps=6, use_cpu=True, **options)
    Trainer(model, arguments, train_dataset=rows, callbacks=list(callbacks)).train()

@case
def nan_between_logs():
    train(bad=[3, 4, 5, 6])
@case
def nan_on_a_gpu():
    as_on_a_gpu()
    train(bad=[3, 4, 5, 6], logging_steps=2, max_grad_norm=0)
@case
def recovery():
    Model.forward = lambda self, x, labels=None: {"loss": self.bias.sum() * 0 + next(losses)}
    losses = iter([2, 2, float("nan"), 2, 2, 2])
    train()
@case
def sigterm():
    class Stop(TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            if state.global_step == 2:
                os.kill(os.getpid(), signal.SIGTERM)
                [one.join() for one in threading.enumerate() if isinstance(one, threading.Timer)]
    train(callbacks=[Stop()], enable_jit_checkpoint=True)
"""


def cases(script):
    """Return a fixture that runs the script once, and selects one case's facts by its name."""

    @pytest.fixture(scope="module")
    def fixture(tmp_path_factory):
        receiver = Receiver(tmp_path_factory.mktemp("cases"))
        receiver.run("-c", PRELUDE + script, env={**OFFLINE, "HOME": str(receiver.folder)})
        named = {facts[1].get("name"): facts for facts in receiver.connections if facts[1:]}

        def select(name):
            receiver.connections = [named[name]]
            return receiver

        yield select
        receiver.close()

    return fixture


pytorch, lightning, hf_trainer = cases(PYTORCH), cases(LIGHTNING), cases(HF_TRAINER)


@pytest.mark.parametrize(
    "name", ["two_optimizers", "wrapped_optimizer", "subclass", "loss_scaler", "resumed"]
)
def test_optimizer_steps_match_the_jobs_own_loop(pytorch, name):
    assert pytorch(name).last_step("optimizer") == (7, None)


def test_a_data_loader_is_life_and_no_step(pytorch):
    facts = pytorch("evaluation")
    assert facts.facts("life")
    assert not facts.facts("step")


def test_tensorboards_step_is_that_of_the_training_loss(pytorch):
    facts = pytorch("tensorboard")
    assert facts.last_step("logger") == (7, None)
    assert facts.losses()[:7] == [(step, pytest.approx(0.1)) for step in range(1, 8)]
    assert facts.series("val_loss") == [(99, 0.3)]
    assert facts.series("norm/gradients")[-1] == (7, 2)


def test_wandbs_count_of_calls_is_no_step(pytorch):
    facts = pytorch("wandb_without_a_step")
    assert not facts.facts("step")
    assert facts.losses() == [(None, 0.5)] * 3
    assert facts.series("eval/acc") == [(None, 1)] * 3


def test_a_value_for_two_trackers_is_sent_once(pytorch):
    assert pytorch("two_trackers").losses() == [(1, 0.1), (2, 0.1), (3, 0.1)]


def test_the_hook_adds_no_graph_frame_or_graph_break(receiver):
    plain, hooked = (receiver.run("-c", COMPILED, hooked=on) for on in (False, True))
    assert hooked.splitlines()[-1] == plain.splitlines()[-1]
    # The second optimizer's first call looks like a part of the seventh step.
    assert receiver.last_step("optimizer") == (7 + 3, None)
    assert "compiling" in [fact["name"] for fact in receiver.facts("activity")]


@pytest.mark.parametrize(
    ("name", "step", "loss_steps"),
    [
        ("nothing_logged", 2, [1, 2]),
        ("resumed", 4, [3, 4]),
        ("gpu_with_a_logger", 4, [2, 4]),
        ("gpu_with_a_bar", 4, [1, 2, 3, 4]),
    ],
)
def test_lightning_gives_the_loss_that_it_has(lightning, name, step, loss_steps):
    facts = lightning(name)
    assert facts.last_step("framework") == (step, step)
    assert facts.losses() == [(step, 2) for step in loss_steps]
    if name != "gpu_with_a_bar":
        assert facts.series("val_loss") == [(step, 3)]


def steps_with_nan(facts):
    return [step for step, loss in facts.losses() if math.isnan(loss)]


def test_the_hf_trainers_hidden_nan_is_sent(hf_trainer):
    assert steps_with_nan(hf_trainer("nan_between_logs")) == [3, 4, 5, 6]
    assert steps_with_nan(hf_trainer("nan_on_a_gpu")) == [4, 6]
    assert str(hf_trainer("recovery").losses()) == "[(3, nan), (4, 2.0)]"


def test_the_hf_trainers_summary_is_not_the_loss(hf_trainer):
    facts = hf_trainer("nan_between_logs")
    assert facts.series("train_loss")
    assert len(facts.losses()) == 4


def test_the_hf_trainer_is_not_done_when_sigterm_ends_it(hf_trainer):
    assert hf_trainer("nan_between_logs").facts("done")
    assert not hf_trainer("sigterm").facts("done")


def test_a_framework_is_named_only_if_it_is_not_set_to_save(hf_trainer, lightning):
    def named(facts):
        return [fact["name"] for fact in facts.facts("framework")]

    assert named(hf_trainer("recovery")) == ["transformers"]
    assert named(hf_trainer("sigterm")) == []
    assert named(lightning("nothing_logged")) == ["lightning"]
    assert named(lightning("saves_on_exception")) == named(lightning("own_on_exception")) == []
