"""Random torch programs, as source text."""

import linecache
import re

import torch

from autoselect import configure
from tests.differential import steps
from tests.differential.arguments import COUNT


def _draw(random, names):
    """A statement, and the name that holds its value."""

    def recent():
        return names[max(len(names) - 1 - int(random.expovariate(1.2)), 0)]

    kinds, weights = zip(*steps.KINDS, strict=True)
    template = random.choice(random.choices(kinds, weights)[0])
    a = recent() if len(names) > COUNT else names[0]
    if template in steps.WRITES + steps.VIEWS and random.random() < 0.4:
        a = random.choice(names)
    n, m = random.choices(steps.NUMBERS, k=2)
    b, c = random.choices(names, k=2)
    text = template.format(a=a, b=b, c=c, n=n, m=m, dtype=random.choice(steps.DTYPES))
    if re.search(r" [-+*/]*= ", text):
        return text, a
    name = f"v{len(names)}"
    return f"{name} = {text}", name


def _source(statements, results):
    body = [*statements, f"return [{', '.join(results)}]"]
    return "def program(x, y, z, s):\n" + "".join(f"    {line}\n" for line in body)


def function_of(source):
    file = f"<program {hash(source)}>"
    linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file)
    names = dict(steps.NAMES)
    exec(compile(source, file, "exec"), names)
    return names["program"]


def _is_sound(source, arguments):
    """It runs, backward too, and is not all NaN."""
    try:
        [result] = function_of(source)(*arguments.make()[2])
        if result.requires_grad:
            result.sum().backward()
    except (RuntimeError, IndexError, TypeError, ValueError):
        return False
    return result.numel() == 0 or bool(torch.isfinite(result).any())


def generate(random, arguments):
    """Most programs run on `arguments`. A few keep a step that raises."""
    statements, names, latest = [], ["x", "y", "z"], "x"
    length = random.randint(1, 7)
    with configure(mode="off"):
        for _ in range(10 * length):
            statement, name = _draw(random, names)
            trial = _source([*statements, statement], [name])
            if len(statements) < length and (_is_sound(trial, arguments) or random.random() < 0.08):
                statements.append(statement)
                names += [name] * (name not in names)
                latest = name
            if len(statements) == length:
                break
    others = random.sample(names, random.choice([0, 0, 0, 1, 2]))
    return _source(statements, [latest, *others])
