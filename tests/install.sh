#!/usr/bin/env bash
# Runs the README's first screen, word for word, in clean environments: at the newest versions that resolve,
# and at the lowest that setup.cfg declares; from a clone, a git URL and the wheel; with a C compiler and without.
set -euo pipefail
python=$(realpath --no-symlinks "$1")
root=$(git rev-parse --show-toplevel)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

git clone --quiet "$root" clone
# The wheel is built from the source distribution, so that is checked too.
[ -n "${COVERING-}" ] || "$python" -m build --outdir dist clone >build.log 2>&1 || { cat build.log; exit 1; }
awk '/^```sh$/ { inside = 1; next } inside && /^```$/ { exit } inside' clone/README.md >first-screen.sh
grep -q '^pip install \.$' first-screen.sh
sed -n '/^install_requires/,/^$/s/^ *\([A-Za-z0-9_-]*\)>=\([0-9.]*\).*/\1==\2/p' clone/setup.cfg >lowest.txt
: >newest.txt

mkdir only-git
ln -s "$(command -v git)" only-git/

# first_screen VERSIONS SOURCE KERNELS: with "stock", no compiler is on the path.
first_screen() (
  echo "== The $1 versions, from $2, for $3 kernels"
  [ -d "$1" ] || "$python" -m venv "$1"
  "$1/bin/pip" uninstall --quiet --yes graphbuilder 2>/dev/null
  [ "$3" = native ] && programs=$PATH || programs=$work/only-git
  export PIP_CONSTRAINT="$work/$1.txt" PIP_QUIET=1 XDG_CACHE_HOME="$work/cache-$3" HF_HOME="$hub"
  sed "s|^pip install \.$|pip install '$2'|" first-screen.sh >commands.sh
  (cd clone && PATH="$work/$1/bin:$programs" "$BASH" -e ../commands.sh) >said.log 2>&1 || { cat said.log; exit 1; }
  rm -r clone/out
  grep -i 'force' said.log | head -n 1
  grep '^OK' said.log
  if [ "$3" = native ]; then
    grep "graphbuilder's kernels against" said.log
  else
    grep -m 1 'there is no C compiler' said.log
  fi
)

# The rest of the command line, in an environment that first_screen has filled.
other_commands() (
  export PATH="$work/$1/bin:$PATH"
  python -c 'import importlib.util as u; assert not any(map(u.find_spec, ["torch", "transformers", "ops", "layers"]))'
  graphbuilder --version
  graphbuilder build --help >/dev/null
  graphbuilder demo | tail -n 1
  graphbuilder build clone/examples/mqa.toml -o layer --ring 2 --force >/dev/null 2>&1
  graphbuilder verify layer --html page.html | tail -n 1
)

hub=${HF_HOME:-${XDG_CACHE_HOME:-$HOME/.cache}/huggingface}
wheel=$(echo "$work"/dist/*.whl)
# The first starts from an empty cache of models.
hub=$work/empty-hub first_screen lowest "git+file://$root" native
other_commands lowest
if [ -z "${COVERING-}" ]; then
  first_screen lowest "$wheel" native
  first_screen newest . native
  other_commands newest
  first_screen newest "git+file://$root" stock
  first_screen newest "$wheel" stock
fi
