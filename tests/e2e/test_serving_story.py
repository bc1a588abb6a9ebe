"""From a drafter that someone else trained to a server that drafts with its adapted copy."""

import shutil
import sys

from tests.rig.kinds import in_container
from tests.trainer import taught, tiny

THEIR_PROMPTS, OUR_PROMPTS = ["Why?", "Count."], ["A fish?", "Tea?"]


@in_container
def test_a_warm_start_on_a_host_is_pulled_and_served(lab, tmp_path_factory, tmp_path):
    models = taught.Models(tmp_path_factory)
    published = models.drafter(THEIR_PROMPTS, steps=40)
    shutil.copytree(tiny.ROOT / "trainer", lab.project / "trainer")
    shutil.copytree(models.target, lab.project / "target")
    shutil.copytree(published, lab.project / "published")
    taught.rows(lab.project / "traffic.jsonl", OUR_PROMPTS)
    lab.configure(
        files=["trainer/", "target/", "published/", "traffic.jsonl"],
        command="python -m trainer train --target target --data traffic.jsonl --output out",
        python=sys.executable,
        env={"HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"},
    )

    lab.run("deploy")
    recipe = taught.RECIPE | {"init_from": "published", "steps": 50}
    lab.run("launch", "--tag", "tl", "--", *tiny.flags(recipe))
    assert "tl: succeeded" in lab.run("watch").err
    lab.run("pull", "--tag", "tl", "out/drafter")

    adapted = lab.project / "outputs/tl/out/drafter"
    assert (adapted / "config.json").read_text() == (published / "config.json").read_text()
    assert "\npublished\n" in (adapted / "README.md").read_text()
    # This also checks that the server writes the target's own greedy text.
    before, after = (
        sum(taught.verifications_in_llama_cpp(models.target, drafter, tmp_path, OUR_PROMPTS))
        for drafter in (published, adapted)
    )
    assert after < before
    assert after < sum(map(taught.tokens, OUR_PROMPTS)) / 2
