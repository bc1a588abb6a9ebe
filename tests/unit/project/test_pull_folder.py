"""The folder that `pull` writes into."""

import tempfile
from pathlib import Path

from hypothesis import given
from hypothesis import strategies as st

from dflashctl.agent.common.errors import CheckFailed
from dflashctl.config.cache import JsonCache
from dflashctl.project.pull_folder import PullFolder
from tests.unit.strategies import names, seeded


@seeded
@given(st.lists(names | st.sampled_from(["..", ".", "", "out"]), min_size=1, max_size=3))
def test_no_name_from_a_host_leads_out_of_the_folder_of_a_pull(parts):
    with tempfile.TemporaryDirectory() as top:
        folder = Path(top, "a/b/c/target")
        folder.mkdir(parents=True)
        (folder / "out").symlink_to(top)
        output = {"path": "/".join(parts), "size": 0, "modified": 0, "executable": False}
        target = PullFolder(folder, JsonCache(top), "", None)
        try:
            target.open(output, 0)[0].close()
            target.place(output)
        except CheckFailed:
            expected = []
        else:
            expected = [folder / output["path"]]
        assert [path for path in Path(top).rglob("*") if path.is_file()] == expected
