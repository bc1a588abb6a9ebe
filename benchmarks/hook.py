"""What the hook costs a step and a Python's start: `python -m benchmarks.hook [CASE]...`.

Two copies of a tiny job run side by side, one with the hook. Each step sleeps for 10 ms, as if it
waited for a GPU. The cost is the difference in CPU time, which includes the hook's own thread.
"""

import os
import socket
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

from dflashctl.agent.hook.facts import MAX_PACKET_BYTES, SOCKET_VARIABLE
from dflashctl.agent.launch.start import hook_files
from dflashctl.host.payload import _archive

STEP_SECONDS, WINDOW, WINDOWS, PAIRS = 0.01, 50, 11, 7
# `pace` prints the CPU time after each window of steps, and then waits for the other copy.
PRELUDE = f"""
import sys, time, torch
torch.set_num_threads(1)
STEPS, steps = {WINDOW * WINDOWS}, 0
rows = torch.ones(STEPS, 1)
def pace():
    global steps
    steps += 1
    time.sleep({STEP_SECONDS})
    if steps % {WINDOW} == 0:
        print("cpu", time.process_time(), flush=True)
        sys.stdin.readline()
"""
LOOP = """
model = torch.nn.Linear(1, 1)
optimizer = torch.optim.SGD(model.parameters())
for x in torch.utils.data.DataLoader(rows):
    model(x).sum().backward()
    optimizer.step()
    pace()
"""
CASES = {
    "PyTorch": LOOP,
    "TensorBoard": "from torch.utils.tensorboard import SummaryWriter\nwriter = SummaryWriter()"
    + LOOP
    + "    for name in ('loss', 'lr', 'norm'): writer.add_scalar(name, 1 / steps, steps)",
    "Trainer": """
from transformers import Trainer, TrainingArguments
class Model(torch.nn.Linear):
    def forward(self, x):
        pace()
        return {"loss": super().forward(x).sum()}
options = dict(max_steps=STEPS, per_device_train_batch_size=1, save_strategy="no", use_cpu=True)
arguments = TrainingArguments("out", logging_steps=10, disable_tqdm=True, **options)
Trainer(Model(1, 1), arguments, train_dataset=[{"x": x} for x in rows]).train()
""",
    "Lightning": """
import lightning
class Model(lightning.LightningModule):
    def training_step(self, x):
        pace()
        loss = self.layer(x).sum()
        self.log("train_loss", loss)
        return loss
    def configure_optimizers(self):
        self.layer = torch.nn.Linear(1, 1)
        return torch.optim.SGD(self.parameters())
trainer = lightning.Trainer(max_epochs=1, enable_progress_bar=False)
trainer.fit(Model(), torch.utils.data.DataLoader(rows))
""",
    "Keras": """
import keras
model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
model.compile("sgd", "mse")
pacer = keras.callbacks.LambdaCallback(on_train_batch_begin=lambda *_, **__: pace())
model.fit(rows, rows, batch_size=1, verbose=0, callbacks=[pacer])
""",
}


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        plain = {"HOME": folder, "KERAS_BACKEND": "torch", "HF_HUB_OFFLINE": "1"}
        hooked = {**plain, "PYTHONPATH": store_hook(Path(folder)), SOCKET_VARIABLE: listen()}
        off, on = start_up([plain, hooked])
        print(f"start-up: {off * 1e3:.1f} ms without the hook, {on * 1e3:.1f} ms with it")
        for name in sys.argv[1:] or CASES:
            # Two Pythons differ by themselves, so one pair is not enough.
            pairs = [cpu_per_step(CASES[name], [plain, hooked], folder) for _ in range(PAIRS)]
            costs = sorted(on - off for off, on in pairs)
            off, cost = statistics.median(off for off, _ in pairs), statistics.median(costs)
            print(
                f"{name}: {off * 1e6:.0f} us a step without the hook, and {cost * 1e6:.0f} us more "
                f"with it ({costs[0] * 1e6:.0f} to {costs[-1] * 1e6:.0f}), "
                f"{cost / STEP_SECONDS:.2%} of a 10 ms step"
            )


def store_hook(folder: Path) -> str:
    for name, content in hook_files(_archive()).items():
        (folder / "hook" / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / "hook" / name).write_bytes(content)
    return str(folder / "hook")


def listen() -> str:
    """Read and drop what one Python after another sends, and return the socket's name."""
    name = f"dflashctl-benchmark-{os.getpid()}"
    listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    listener.bind(f"\0{name}")
    listener.listen()

    def drain() -> None:
        while True:
            with listener.accept()[0] as connection:
                while connection.recv(MAX_PACKET_BYTES):
                    pass

    threading.Thread(target=drain, daemon=True).start()
    return name


def start_up(environments: list[dict[str, str]]) -> list[float]:
    """Return the median time of a Python that does nothing, in each environment."""
    times: list[list[float]] = [[] for _ in environments]
    for _ in range(50):
        for env, own in zip(environments, times, strict=True):
            began = time.perf_counter()
            subprocess.run([sys.executable, "-c", ""], env=env, check=True)
            own.append(time.perf_counter() - began)
    return [statistics.median(own) for own in times]


def cpu_per_step(script: str, environments: list[dict[str, str]], folder: str) -> list[float]:
    """Return each copy's CPU seconds a step, after the first window."""
    pipe, command = subprocess.PIPE, [sys.executable, "-c", PRELUDE + script]
    jobs = [
        subprocess.Popen(
            command, env=env, cwd=folder, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL
        )
        for env in environments
    ]
    clocks: list[list[float]] = [[] for _ in jobs]
    for _ in range(WINDOWS):
        for job, own in zip(jobs, clocks, strict=True):
            assert job.stdout
            own.append(next(float(line[4:]) for line in job.stdout if line.startswith(b"cpu ")))
        for job in jobs:
            assert job.stdin
            os.write(job.stdin.fileno(), b"\n")
    for job in jobs:
        job.communicate()
    return [(own[-1] - own[0]) / (WINDOW * (WINDOWS - 1)) for own in clocks]


if __name__ == "__main__":
    main()
