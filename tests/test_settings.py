from pathlib import Path

import pytest

import autoselect
from autoselect import Tolerance, configure
from autoselect.core import settings


def test_with_configure_restores_even_after_an_error():
    before = settings.current()
    with pytest.raises(KeyError), configure(mode="FROZEN", tolerance=Tolerance(1e-3)):
        assert (settings.current().mode, settings.current().tolerance) == (
            "frozen",
            Tolerance(1e-3),
        )
        raise KeyError
    assert settings.current() == before


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"mode": "frozn"}, "did you mean 'frozen'"),
        ({"tolerance": "tight"}, "unknown tolerance"),
        ({"budget_s": float("nan")}, "positive number of seconds"),
        ({"shape_key": 3}, "bucket, exact"),
    ],
)
def test_bad_setting_is_named_and_changes_nothing(given, message):
    before = settings.current()
    with pytest.raises(ValueError, match=message):
        configure(cache_dir="elsewhere", **given)
    assert settings.current() == before


def test_settings_survive_the_environment(monkeypatch):
    wanted = settings.Settings(
        Path("/a b"), "off", Tolerance(1e-3, 2e-9), "exact", 0.5, (Path("/x"), Path("/y"))
    )
    for name, value in settings.to_environment(wanted).items():
        monkeypatch.setenv(name, value)
    assert settings.from_environment() == wanted
    monkeypatch.setenv("AUTOSELECT_BUDGET_S", "soon")
    with pytest.raises(ValueError, match="AUTOSELECT_BUDGET_S: budget_s must be"):
        settings.from_environment()


def test_negative_tolerance_is_refused():
    with pytest.raises(ValueError, match="rtol must be"):
        Tolerance(-1)


def test_every_public_name_loads():
    assert all(getattr(autoselect, name) for name in autoselect.__all__)
