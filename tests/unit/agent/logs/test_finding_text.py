"""Findings as text."""

from dflashctl.agent.logs.failures import finding
from dflashctl.agent.logs.finding_text import paragraphs


def test_a_finding_that_only_a_later_version_knows_is_shown():
    stored = finding("stalled", "it broke", "mend it") | {"id": "new-kind"}
    assert paragraphs([stored]) == [("error", "new-kind: ", "it broke", "mend it")]
