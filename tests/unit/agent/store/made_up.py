"""Records of ended runs, written as `launch` and the supervisor write them."""

from dflashctl.agent.store.runs import Run, new_run_id


def add_run(workspace, tag, log="", **spec):
    workspace.records.mkdir(parents=True, exist_ok=True)
    record = {"id": new_run_id(workspace), "tag": tag, "session": "train", "release": "0" * 12}
    record |= {"command": "train", "args": [], "gpus": None, "python": "python3", "copy_to": None}
    record |= {"clear": [], "started": 1.0, "old_log": None, "clock_offset": 0.0}
    run = Run(workspace, {**record, "supervisor": {"pid": 0, "started": 0, "boot": ""}, **spec})
    run.folder.mkdir()
    run.save()
    run.log().write_text(log)
    run.save_outcome({"state": "succeeded", "exit_code": 0, "ended": 2.0, "interrupted_by": None})
    return run
