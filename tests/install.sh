#!/usr/bin/env bash
# Runs the README's first screen, word for word, in clean environments: at the newest versions that resolve,
# and at the lowest that setup.cfg declares. The one does it again from a git URL, the other from the wheel.
set -euo pipefail
python=$(realpath --no-symlinks "$1")
root=$(git rev-parse --show-toplevel)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

git clone --quiet "$root" clone
# The wheel is built from the source distribution, so that is checked too.
"$python" -m build --outdir dist clone >build.log 2>&1 || { cat build.log; exit 1; }
awk '/^```sh$/ { inside = 1; next } inside && /^```$/ { exit } inside' clone/README.md >first-screen.sh
grep -q '^pip install \.$' first-screen.sh
sed -n '/^install_requires/,/^$/s/^ *\([A-Za-z0-9_-]*\)>=\([0-9.]*\).*/\1==\2/p' clone/setup.cfg >lowest.txt
: >newest.txt

for versions in newest lowest; do
  "$python" -m venv "$versions"
  [ "$versions" = newest ] && other="git+file://$root" || other=$(echo "$work"/dist/*.whl)
  for source in . "$other"; do
    echo "== The $versions versions, from $source"
    (
      export PATH="$work/$versions/bin:$PATH" PIP_CONSTRAINT="$work/$versions.txt" PIP_QUIET=1
      cd clone
      sed "s|^pip install \.$|pip install '$source'|" ../first-screen.sh | bash -e >../said.log 2>&1 || { cat ../said.log; exit 1; }
      rm -r out
      cd ..
      grep -i 'force' said.log | head -n 1
      grep '^OK' said.log
      python -c 'import importlib.util as u; assert not any(map(u.find_spec, ["torch", "transformers", "ops", "layers"]))'
      graphbuilder --version
      graphbuilder build --help >/dev/null
      if [ "$source" = . ]; then
        graphbuilder demo | tail -n 1
        graphbuilder build clone/examples/mqa.toml -o layer --ring 2 --force >/dev/null 2>&1
        graphbuilder verify layer --html page.html | tail -n 1
      fi
      pip uninstall --yes graphbuilder
    )
  done
done
