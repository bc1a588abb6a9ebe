import json
import signal

import pytest

from tests.rig.kinds import in_container
from tests.rig.waiting import wait_for


def card(index, used, load, **more):
    return {
        "index": index,
        "uuid": f"GPU-{index}",
        "name": "NVIDIA RTX PRO 6000 Blackwell Server Edition",
        "memory.used": used,
        "memory.total": 97887,
        "utilization.gpu": load,
        "temperature.gpu": 61,
        "power.draw": 412.35,
        "power.limit": "600.00",
        **more,
    }


def test_an_idle_card_beside_a_busy_one_and_a_nearly_full_one(lab):
    lab.set_gpus(gpus=[card(0, 97159, 100), card(1, 74131, 1), card(2, 600, 0)])
    report = lab.run("gpus", "--json").json
    assert [(g["index"], g["memory_used_mib"], g["utilization"]) for g in report["gpus"]] == [
        (0, 97159, 100),
        (1, 74131, 1),
        (2, 600, 0),
    ]
    full, idle = report["warnings"]
    assert full.startswith("GPU 0 is nearly full (97159 of 97887 MiB)")
    assert idle.startswith("GPU 1 holds 74131 MiB but idles at 1% while GPU 0 is busy")
    table = lab.run("gpus").out
    assert "████████░░ 74131/97887 ░░░░░░░░░░ 1% 61C 412/600" in " ".join(table.split())
    assert f"warning: {idle}" in table


def test_gpus_that_all_idle_raise_no_warning(lab):
    lab.set_gpus(gpus=[card(0, 70000, 0), card(1, 70000, 2)])
    assert lab.run("gpus", "--json").json["warnings"] == []


def test_an_unknown_cell_is_never_zero(lab):
    lost = card(2, "[GPU is lost]", "[GPU is lost]")
    lab.set_gpus(gpus=[card(0, 9, 99), card(1, 70000, "[Not Supported]", name="A, B"), lost])
    report = lab.run("gpus", "--json").json
    assert (report["gpus"][1]["utilization"], report["gpus"][1]["name"]) == (None, "A, B")
    assert report["gpus"][2]["memory_used_mib"] is None
    assert [text.partition(":")[0] for text in report["warnings"]] == [
        "GPU 2 reports 'GPU is lost'"
    ]
    assert "?/97887" in lab.run("gpus").out


@in_container
def test_no_gpu_is_an_answer(lab):
    assert lab.run("gpus").out == "no NVIDIA GPU\n"
    lab.sh("touch /dev/nvidia0")
    assert "nvidia-smi finds no GPU" in lab.run("gpus").out
    lab.sh("rm /dev/nvidia0")
    (lab.folder / "bin/nvidia-smi").unlink()
    assert lab.run("gpus", "--json").json == {
        "host": "lab",
        "gpus": [],
        "warnings": [],
        "others": [],
    }
    lab.sh("touch /dev/nvidia0")
    assert "nvidia-smi does not" in lab.run("gpus").out


@pytest.mark.parametrize(
    ("scenario", "said"),
    [
        (
            {"exit": 18, "says": "Failed to initialize NVML: Driver/library version mismatch"},
            "same version of the NVIDIA libraries",
        ),
        ({"exit": 15, "says": "GPU has fallen off the bus"}, "fallen off the bus"),
        ({"gpus": [{"lost": "GPU0: 0000:02:00.0"}]}, "GPU0: 0000:02:00.0: Unknown Error"),
        ({"hang": 600}, "gave no answer"),
    ],
)
def test_a_broken_driver_is_exit_3(lab, scenario, said):
    lab.set_gpus(**scenario)
    assert said in lab.run("gpus", code=3).err


@in_container
def test_processes_in_a_container(lab):
    app = {"gpu_uuid": "GPU-1", "pid": 1, "used_memory": 500, "process_name": "[Not Found]"}
    lab.set_gpus(gpus=[card(0, 9000, 90), card(1, 9000, 90), card(2, 9000, 90)], apps=[app])
    lab.launch("open:/dev/nvidia0", flags=["--wait"])
    rows = lab.run("gpus").out.splitlines()[2:]
    assert f"python3 job.py (pid {lab.pids()[0]}, tag tl)" in rows[0]
    assert "process (host pid 1, 500 MiB)" in rows[1]
    assert "none visible from here" in rows[2]


def test_watch_keeps_reading(lab):
    lab.set_gpus(gpus=[card(0, 1111, 5)])
    lines, screen = (
        lab.start("gpus", "--watch", "--json"),
        lab.terminal("gpus", "--watch", columns=80),
    )
    screen.expect("1111/97887")
    wait_for(lambda: lines.out)
    lab.set_gpus(gpus=[card(0, 2222, 5)])
    screen.expect("2222/97887")
    wait_for(lambda: "2222" in lines.out)
    screen.type("\x03")
    lines.signal(signal.SIGINT)
    assert screen.finish() == 130
    readings = [json.loads(line) for line in lines.finish(code=130).out.splitlines()]
    assert {reading["gpus"][0]["memory_used_mib"] for reading in readings} == {1111, 2222}


def test_an_nvidia_smi_that_cannot_start_is_a_broken_driver_and_keeps_no_cpu_job_back(lab):
    lab.set_gpus()
    program = lab.folder / "bin/nvidia-smi"
    program.unlink()
    program.touch(0o755)  # as a bind mount leaves it
    lab.launch("steps:3", "exit:0")
    lab.wait_for_state("succeeded")
    assert "nvidia-smi did not start" in lab.run("gpus", code=3).err


def test_a_job_that_hides_the_gpus_is_not_told_of_a_lost_one(lab):
    lab.set_gpus(gpus=[{"lost": "GPU0: 0000:02:00.0"}])
    lab.configure(env={"CUDA_VISIBLE_DEVICES": "-1"})
    lab.launch("steps:3", "hold", "exit:1")
    lab.release_job()
    assert "gpu-lost" not in [found["id"] for found in lab.wait_for_state("failed")["findings"]]
