"""Fill a workspace with copies of a real run's records, as an older dflashctl would add them."""

import json
import os


def add_old_runs(private, count, tag_of, release_of=None):
    """Copy the first run `count` times. With `release_of`, each gets a release of its own."""
    records = private / "records"
    model = next(records.glob("1-*"))
    files = {path.name: path.read_bytes() for path in model.glob("*.json")}
    record = json.loads(files["run.json"])
    manifest = (private / f"releases/{record['release']}.json").read_bytes()
    first = max(int(name.partition("-")[0]) for name in os.listdir(records)) + 1
    ids = [f"{number}-{number:016x}" for number in range(first, first + count)]
    for number, run_id in enumerate(ids):
        copy = {**record, "id": run_id, "tag": tag_of(number), "old_log": "removed.log"}
        if release_of:
            copy["release"] = release_of(number)
            (private / f"releases/{copy['release']}.json").write_bytes(manifest)
        (records / run_id).mkdir()
        for name, data in {**files, "run.json": json.dumps(copy).encode()}.items():
            (records / run_id / name).write_bytes(data)
    return ids
