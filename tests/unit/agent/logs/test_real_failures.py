"""`diagnose` on the logs of failures that really happened, in torch and transformers."""

import os
import subprocess
import sys
from pathlib import Path

from dflashctl.operations.diagnose import diagnose_file

# Each is a function of provoke.py, and begins with the id that it must get.
NAMES = [
    *("fx_trace_race", "cuda_unavailable", "disk_full", "bad_checkpoint"),
    *("bad_checkpoint__safetensors", "port_in_use", "missing_compiler", "host_oom", "crashed"),
    *("killed", "killed__data_worker", "nccl_timeout__gloo", "diverged", "model_access"),
    *("missing_extension", "recompile_limit", "exception__behind_a_bar"),
    "nothing__logged_and_carried_on",
]


def test_each_real_failure_gets_its_name(tmp_path):
    env = {
        **os.environ,
        "CUDA_VISIBLE_DEVICES": "",
        "GLOO_SOCKET_IFNAME": "lo",
        "HF_HUB_OFFLINE": "1",
        "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "inductor"),
    }
    program = Path(__file__).with_name("provoke.py")
    subprocess.run([sys.executable, program, tmp_path, *NAMES], env=env, check=True)

    first = {}
    for name in NAMES:
        log = tmp_path / f"{name}.log"
        assert log.read_text()
        first[name] = next((found["id"] for found in diagnose_file(log)["findings"]), "nothing")
    assert first == {name: name.partition("__")[0].replace("_", "-") for name in NAMES}
