#!/usr/bin/env bash
# Installs the committed tree outside the checkout, from a wheel and from a git URL, and runs
# `warm`, `run` and the vLLM plugin with each. Dependencies are borrowed from the environment given.
set -euo pipefail
checkout=$(cd "$(dirname "$0")/.." && pwd)
python=$(cd "$1" && pwd)/bin/python
borrowed=$("$python" -c 'import site; print(site.getsitepackages()[0])')
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

echo "import torch; torch.nn.GELU()(torch.randn(512, 512))" > program.py
git clone -q "$checkout" clone
"$python" -m pip wheel -q --no-deps -w wheel ./clone
rm -rf clone
for source in "$scratch"/wheel/*.whl "git+file://$checkout"; do
    "$python" -m venv --clear --without-pip venv
    "$python" -m pip --python venv/bin/python install -q --no-deps "$source"
    echo "$borrowed" > "$(venv/bin/python -c 'import site; print(site.getsitepackages()[0])')/borrowed.pth"
    venv/bin/python -c "import autoselect.variants as v; assert v.__file__.startswith('$scratch'), v"
    export AUTOSELECT_CACHE_DIR=$scratch/venv/cache
    venv/bin/autoselect warm --ops sigmoid --dtypes fp32 | grep 'NaN at x=88.75'
    venv/bin/autoselect report -o report.html
    venv/bin/autoselect run program.py 2>&1 | grep 'gelu.*GELU'
    venv/bin/python -c "from importlib.metadata import distribution
[plugin] = distribution('autoselect').entry_points.select(group='vllm.general_plugins')
plugin.load()()"
done
echo "A wheel and a git URL each install and run."
