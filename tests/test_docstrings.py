"""The examples in the public names' docstrings run, and give what they show."""

import doctest

import pytest

import autoselect


@pytest.mark.parametrize("name", autoselect.__all__)
def test_public_name_has_an_example_that_works(name, tmp_path, monkeypatch, kernels_win):
    monkeypatch.chdir(tmp_path)
    names = {public: getattr(autoselect, public) for public in autoselect.__all__}
    examples = doctest.DocTestParser().get_doctest(names[name].__doc__, names, name, None, None)
    with autoselect.configure():
        failed, attempted = doctest.DocTestRunner().run(examples)
    assert attempted and not failed
