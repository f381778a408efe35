"""The tables of published figures in `data/`. Each names its source in a comment."""

import csv
from importlib import resources


def read_table(name: str) -> list[dict[str, str]]:
    lines = (resources.files("autoselect") / "data" / name).read_text().splitlines()
    return list(csv.DictReader(line for line in lines if not line.startswith("#")))
