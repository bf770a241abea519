#!/usr/bin/env bash
# Installs the wheel, and then the git repository, into a clean environment, and runs the demo elsewhere.
set -euo pipefail
python=$(realpath --no-symlinks "$1")
root=$(git rev-parse --show-toplevel)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

# The wheel is built from the source distribution, so that is checked too.
"$python" -m build --outdir "$work/dist" "$root" >"$work/build.log" 2>&1 || { cat "$work/build.log"; exit 1; }
cd "$work"
"$python" -m venv clean
clean/bin/pip install --quiet dist/*.whl
clean/bin/python -c 'import importlib.util as u; assert not any(map(u.find_spec, ["torch", "transformers", "ops", "layers"]))'
clean/bin/graphbuilder demo

clean/bin/pip uninstall --quiet --yes graphbuilder
clean/bin/pip install --quiet "git+file://$root"
clean/bin/graphbuilder build "$root/examples/mqa.toml" -o out --ring 2
clean/bin/graphbuilder verify out --html page.html
clean/bin/python -c 'from graphbuilder.verification.plans import natural_text; natural_text(None, 1)'
