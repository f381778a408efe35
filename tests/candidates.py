"""A subject's candidates, by the names that a report prints."""

from autoselect.selection.candidates import Candidates
from autoselect.selection.store.names import candidate_named


def offered(subject):
    space = subject.search_space()
    return [candidate.name for candidate in (*space.combinations(), *space.listed)]


def build(subject, names):
    return subject.build(list(map(candidate_named, names)))


def admit(subject, names):
    """The names that passed the gate, and every outcome."""
    candidates = Candidates(subject)
    admitted = candidates.admit(list(map(candidate_named, names)))
    return [built.candidate.name for built in admitted], candidates.outcomes
