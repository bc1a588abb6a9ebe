"""The bundle that a deploy sends."""

import hashlib
import io
import tempfile
from pathlib import Path

from hypothesis import given
from hypothesis import strategies as st

from dflashctl.agent.common.protocol import Channel
from dflashctl.config.load import HostConfig
from dflashctl.config.settings import Settings
from dflashctl.project import bundle
from dflashctl.project.selection import select
from tests.unit.strategies import names, seeded


@seeded
@given(st.dictionaries(st.tuples(names, names), st.binary(max_size=30), min_size=1, max_size=5))
def test_a_bundle_holds_each_selected_file_whatever_its_name(tree):
    with tempfile.TemporaryDirectory() as folder:
        root, contents = Path(folder), {"/".join(parts): data for parts, data in tree.items()}
        for path, data in contents.items():
            (root / path).parent.mkdir(exist_ok=True)
            (root / path).write_bytes(data)
        paths = list(select(HostConfig("lab", root, Settings())).files)
        assert paths == sorted(contents)
        files = {path: {"sha256": hashlib.sha256(contents[path]).hexdigest()} for path in paths}
        channel = Channel(io.BytesIO(b"".join(bundle.frames(root, files, paths))).read, None)
        assert b"".join(channel.receive_stream()) == b"".join(map(contents.get, paths))
