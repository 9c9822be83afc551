#!/usr/bin/env bash
# Installs the project with uv, at the tested versions: install.sh FOLDER EXTRAS [UV ARGUMENTS...]
# An environment in FOLDER is kept and added to, unless PYTHON names the interpreter of a new one.
set -euo pipefail
folder=$1 extras=$2
shift 2

if ! uv=$(command -v uv); then
  uv=.venv-uv/bin/uv
  test -x $uv || { python3 -m venv --clear .venv-uv && .venv-uv/bin/pip install --quiet uv; }
fi

if [ -n "${PYTHON:-}" ] || [ ! -x "$folder/bin/python" ]; then
  # pyenv's shims run only its selected versions.
  for bin in "${PYENV_ROOT:-$HOME/.pyenv}"/versions/3.1[1-3]*/bin; do PATH=$bin:$PATH; done
  # The newest tested one that is here, or that uv can download. Python 3.11 gets an older JAX.
  if [ -n "${PYTHON:-}" ]; then wanted=("$PYTHON"); else wanted=(3.13 3.12 '>=3.11.4,<3.12'); fi
  for python in "${wanted[@]}"; do
    failure=$("$uv" venv --quiet --clear --python "$python" "$folder" 2>&1) && failure= && break
  done
  [ -z "$failure" ] || { echo "Found no Python for ${wanted[*]}: $failure" >&2; exit 1; }
fi

version=$("$folder/bin/python" --version)
constraints=constraints.txt
[[ $version != "Python 3.11."* ]] || constraints=constraints-py311.txt
echo "Installing into $folder: $version, with $(grep '^jax==' $constraints) from $constraints"
"$uv" pip install --quiet --python "$folder" --constraints $constraints \
  --editable ".${extras:+[$extras]}" "$@"
