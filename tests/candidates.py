"""A subject's candidates, by the names that a report prints."""

import re

from autoselect.selection.candidates import Candidates
from autoselect.selection.search import SearchSpace
from autoselect.selection.store.names import candidate_named


def offered(subject):
    space = subject.search_space()
    return [candidate.name for candidate in (*space.combinations(), *space.listed)]


def named(subject, names):
    """An invented candidate's name does not hold its formula, so the subject is asked for it."""
    is_invented = any(re.search("derived_|fitted_", name) for name in names)
    space = subject.search_space() if is_invented else SearchSpace()
    invented = {each.name: each for each in (*space.combinations(), *space.listed)}
    return [invented.get(name) or candidate_named(name) for name in names]


def build(subject, names):
    return subject.build(named(subject, names))


def admit(subject, names):
    """The names that passed the gate, and every outcome."""
    candidates = Candidates(subject)
    admitted = candidates.admit(named(subject, names))
    return [built.candidate.name for built in admitted], candidates.outcomes
