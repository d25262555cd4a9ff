#!/usr/bin/env bash
# Installs the last commit outside the checkout, from a wheel and from a git URL, and trains an example with each.
set -euo pipefail
root=$(git -C "$(dirname "$0")" rev-parse --show-toplevel)
work_directory=$(mktemp -d)
trap 'rm -rf "$work_directory"' EXIT
cd "$work_directory"
git clone --quiet "$root" clone
python3 -m pip wheel --quiet --no-deps --wheel-dir wheels ./clone

for source in "$(echo wheels/bumpless-*.whl)" "git+file://$root"; do
    rm -rf venv run
    python3 -m venv venv
    venv/bin/pip install --quiet --constraint clone/constraints.txt "$source"
    echo "== installed from $source"
    venv/bin/bumpless run quadruple_tank --out run
done
