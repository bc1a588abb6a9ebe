"""Fail for real, in each way that a CPU can: `provoke.py FOLDER` writes FOLDER/<name>.log.

torch is imported once, and each failure gets a fork of its own.
"""

import datetime
import json
import logging
import os
import socket
import subprocess
import sys
import threading
import traceback
from pathlib import Path

import torch
import torch._dynamo
import torch.distributed as dist
from tqdm import tqdm


def in_thread(work):
    thread = threading.Thread(target=work, name="drafter-0")
    thread.start()
    thread.join()


def fx_trace_race():
    compiled = torch.compile(lambda x: x + 1, backend="eager")
    in_thread(lambda: torch.fx.symbolic_trace(lambda x: compiled(x)))


def cuda_unavailable():
    torch.zeros(1).cuda()


def disk_full():
    torch.save(torch.zeros(100_000), "/dev/full")


def bad_checkpoint():
    torch.save(torch.zeros(10), "cut.pt")
    os.truncate("cut.pt", 500)
    torch.load("cut.pt")


def bad_checkpoint__safetensors():
    from safetensors.torch import load_file, save_file

    save_file({"a": torch.zeros(100)}, "cut.safetensors")
    os.truncate("cut.safetensors", 200)
    load_file("cut.safetensors")


def port_in_use():
    with socket.create_server(("127.0.0.1", 0)) as old_run:
        dist.TCPStore("127.0.0.1", old_run.getsockname()[1], 1, is_master=True)


def missing_compiler():
    from torch._inductor import config, cpp_builder

    config.cpp.cxx = ("no-such-compiler",)
    cpp_builder.get_cpp_compiler()


def host_oom():
    torch.empty(1 << 50)


def crashed():
    program = "import ctypes; ctypes.string_at(0)"
    subprocess.run(["bash", "-c", f"ulimit -c 0; {sys.executable} -c '{program}'; exit 1"])


def killed():
    subprocess.run(["bash", "-c", "sh -c 'kill -9 $$'; exit 1"])


def killed__data_worker():
    class Rows(torch.utils.data.Dataset):
        def __len__(self):
            return 4

        def __getitem__(self, _):
            os.kill(os.getpid(), 9)

    list(torch.utils.data.DataLoader(Rows(), num_workers=1))


def nccl_timeout__gloo():
    rank = int(os.fork() == 0)
    dist.init_process_group("gloo", f"file://{Path.cwd()}/store", rank=rank, world_size=2)
    group = dist.new_group(timeout=datetime.timedelta(seconds=3))
    if rank:
        dist.barrier()
    else:
        dist.all_reduce(torch.zeros(1), group=group)


def diverged():
    weight = torch.ones(1, requires_grad=True)
    for step in range(30):
        loss = (weight**2).sum()
        weight.data -= 1e4 * torch.autograd.grad(loss, weight)[0]
        print(f"step={step} loss={loss.item():.4g}")


def model_access():
    from transformers import AutoConfig

    Path("config.json").write_text(json.dumps({"model_type": "from_the_future"}))
    AutoConfig.from_pretrained(".")


def missing_extension():
    from transformers import AutoModel, LlamaConfig

    AutoModel.from_config(LlamaConfig(), attn_implementation="flash_attention_2")


def recompile_limit():
    compiled = torch.compile(lambda x, text: x + len(text), backend="eager", dynamic=False)
    for number in range(10):
        compiled(torch.zeros(1), "x" * number)


def exception__behind_a_bar():
    # The bar is drawn once more after the traceback, at a step that it had not shown.
    bar = tqdm(total=100, mininterval=60)
    bar.update(7)
    try:
        {}["key"]
    except KeyError:
        traceback.print_exc()
    bar.close()


def nothing__logged_and_carried_on():
    for step in range(3):
        try:
            torch.load("/dev/null")
        except EOFError:
            logging.exception("skipping a shard")
        print(f"step={step} loss=2.5")


def main():
    os.chdir(sys.argv[1])
    sys.stdout.reconfigure(line_buffering=True)
    for name in sys.argv[2:]:
        if child := os.fork():
            os.waitpid(child, 0)
            continue
        log = os.open(f"{name}.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        os.dup2(log, 1)
        os.dup2(log, 2)
        try:
            globals()[name]()
        except Exception:  # noqa: BLE001 - as the interpreter would, without its slow exit
            sys.excepthook(*sys.exc_info())
        os._exit(0)


main()
