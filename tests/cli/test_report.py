import csv
import io
import json
import os
import re
import shutil
import subprocess
from dataclasses import replace

import pytest
from markdown_it import MarkdownIt

from autoselect import export_report
from autoselect.selection.store import bundle
from autoselect.selection.store.cache import DiskCache
from autoselect.tools.report import render
from tests import processes
from tests.commands import cli
from tests.store.samples import decision

HOSTILE = "=cmd|</script><img src=x onerror=\"document.title='run'\">[a](b) *c* `d`\x1b[2J\n[red]"


def hostile():
    plain = decision()
    candidates = tuple(replace(c, name=HOSTILE, reason=HOSTILE) for c in plain.candidates)
    texts = dict.fromkeys(("subject", "device", "winner", "formula", "location", "patch"), HOSTILE)
    return replace(plain, candidates=candidates, **texts)


def test_names_and_messages_stay_text():
    assert "\x1b" not in render([hostile()], "table") and "[red]" in render([hostile()], "table")
    page = MarkdownIt().enable("table").render(render([hostile()], "md"))
    assert "<table>" in page and "onerror" in page
    assert set(re.findall(r"<(\w+)", page)) <= {
        "h1",
        "h2",
        "table",
        "thead",
        "tbody",
        "tr",
        "th",
        "td",
        "br",
        "pre",
        "code",
    }
    rows = list(csv.reader(io.StringIO(render([hostile()], "csv"))))
    assert len(rows) == 4 and not any(cell.startswith("=") for row in rows for cell in row)
    assert "<img" not in render([hostile()], "html")


@pytest.mark.parametrize("format", ["table", "md", "html"])
def test_empty_cache_says_how_to_fill_it(format, cache_dir):
    assert "autoselect warm" in cli("report", "--format", format).stdout
    assert not cache_dir.exists()


def test_filters_apply_to_the_cache_and_to_a_bundle(cache_dir, tmp_path):
    made = [decision(number) for number in range(84)]
    DiskCache(cache_dir).put({d.id: d for d in made})
    (tmp_path / "b.json").write_text(bundle.to_text(made))
    filters = ["--op", "op0,OP1", "--dtype", "bf16", "--device", "CHIP 1", "--format", "json"]
    for source in ([], [tmp_path / "b.json"]):
        found = json.loads(cli("report", *source, *filters).stdout)["decisions"]
        assert sorted(int(d["size"]) for d in found) == [1, 7, 43, 49]
    assert "match none of the 84" in cli("report", "--op", "tanh", status=2).stderr


def test_export_report_takes_its_format_from_the_suffix(cache_dir, tmp_path):
    DiskCache(cache_dir).put({"name": decision()})
    for suffix, start in [
        ("html", "<!doctype"),
        ("json", "{"),
        ("csv", "subject,"),
        ("md", "# "),
        ("txt", "chip"),
    ]:
        export_report(tmp_path / f"r.{suffix}")
        text = (tmp_path / f"r.{suffix}").read_text()
        assert text.startswith(start) and "NaN at x=89, expected 1" in text
    with pytest.raises(ValueError, match="must end in"):
        export_report(tmp_path / "r.pdf")


def in_browser(page, tmp_path, then=""):
    browser = shutil.which("chromium") or shutil.which("chromium-browser")
    if browser is None:
        pytest.skip("chromium is not installed")
    (tmp_path / "page.html").write_text(page.replace("</body>", f"<script>{then}</script></body>"))
    flags = ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"]
    flags += ["--disable-background-networking", "--disable-component-update"]
    flags += ["--no-sandbox"] * (os.geteuid() == 0)
    command = [browser, *flags, f"--user-data-dir={tmp_path / 'profile'}", "--dump-dom"]
    # Chromium keeps a socket in the temporary folder, whose path must be short.
    environment = {name: value for name, value in os.environ.items() if name != "TMPDIR"}
    done = subprocess.run(
        [*command, (tmp_path / "page.html").as_uri()],
        capture_output=True,
        text=True,
        timeout=180,
        check=True,
        env=environment,
    )
    return re.sub(r"<script.*?</script>", "", done.stdout, flags=re.DOTALL)


def test_page_draws_one_decision_and_runs_none_of_its_text(tmp_path):
    page = render([hostile()], "html")
    assert not re.search(r"https?://|\ssrc=[\"']|\shref=", page)
    shown = in_browser(page, tmp_path)
    assert "<title>autoselect report</title>" in shown and "<img" not in re.sub(
        r'"[^"]*"', "", shown
    )
    assert shown.count("<svg") == 2 and shown.count("<rect") == shown.count("<circle") == 2
    assert "<td>x=89</td><td>NaN</td><td>1</td>" in shown


def test_page_of_2000_decisions_filters_them(tmp_path):
    choose = (
        "filters.dtype.value = 'bfloat16'; filters.dispatchEvent(new Event('change')); more.click()"
    )
    shown = in_browser(render(map(decision, range(2000)), "html"), tmp_path, choose)
    assert "2000 of 2000" in shown and "showing 600 of 667" in shown
    assert len(re.findall(r"<details(?![^>]*hidden)", shown)) == 600


def test_page_does_not_count_a_kernel_that_won_a_tie_as_faster(tmp_path):
    made = [replace(decision(n), speedup=speedup) for n, speedup in enumerate([0.98, 1.0, 1.5])]
    export_report(tmp_path / "r.html", made)
    assert "<b>1 of 3</b>decisions found something faster" in (tmp_path / "r.html").read_text()


def test_report_into_a_missing_folder_names_the_file_that_was_asked_for(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"missing/report\.html'$"):
        export_report(tmp_path / "missing" / "report.html", [decision()])


@pytest.mark.parametrize("format", ["csv", "table", "md"])
def test_name_outside_ascii_is_printed_in_an_ascii_locale(format, cache_dir):
    named = replace(decision(), subject="激活")
    DiskCache(cache_dir).put({named.id: named})
    ascii_only = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    done = processes.cli("report", "--format", format, env=ascii_only, encoding="utf-8")
    assert "激活" in done.stdout
