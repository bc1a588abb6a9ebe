"""Whose code a release has, and which release is current for whom."""

import pytest

from dflashctl.agent.store.releases import Releases
from dflashctl.agent.store.workspace import Workspace


@pytest.fixture
def of(tmp_path):
    def releases(owner, protect=True):
        return Releases(Workspace(tmp_path), {"owner": owner, "protect_runs": protect})

    return releases


def deploy(releases, name, others=()):
    releases.save(name, {}, None, list(others))
    releases.activate(name)


def test_each_person_deploys_and_rolls_back_their_own(of):
    for owner, name in (("alice", "a1"), ("bob", "b1"), ("alice", "a2"), ("bob", "b2")):
        deploy(of(owner), name)
    assert (of("alice").current().release, of("alice").earlier()) == ("a2", ["a1"])
    assert of("carol").current().release == of("alice", False).current().release == "b2"
    of("alice").activate("a1", rolling_back=True)
    assert (of("alice").current().release, of("bob").current().release) == ("a1", "b2")
    assert of("bob").names() == ["b2", "a1", "a2", "b1"]


def test_the_same_files_from_two_people_are_current_for_both(of):
    deploy(of("alice"), "same")
    deploy(of("bob"), "same")
    assert of("alice").other_authors("same") == of("bob").other_authors("same") == []
    assert of("carol").other_authors("same") == ["alice", "bob"]
    deploy(of("alice"), "newer")
    assert of("bob").current().release == "same"


def test_files_laid_over_anothers_release_are_named_to_both(of):
    deploy(of("alice"), "mixed", others=["bob"])
    assert of("alice").other_authors("mixed") == ["bob"]
    assert of("bob").other_authors("mixed") == ["alice"]
    deploy(of("alice"), "mixed")
    assert of("alice").other_authors("mixed") == []


def test_a_release_with_no_owner_is_everyones(of):
    deploy(of("alice"), "a1")
    deploy(of("bob"), "b1")
    deploy(of(None, False), "old")
    assert of("alice").current().release == "old"
    assert of("alice").other_authors("old") == []
