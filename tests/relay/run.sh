#!/bin/sh
# Runs the Relay tests in .venv-relay, which it sets up. Their TVM exists only for Python 3.10 on x86-64 Linux.
# Where no Python 3.10 is installed it skips, unless CI=true: then it fetches one, or fails.
set -eu
cd "$(dirname "$0")/../.."
environment=.venv-relay
fetched=$PWD/.venv-python310

skip() {
  echo "Skipping the Relay tests: $1"
  exit 0
}

installed_python() {
  pyenv_root=$(pyenv root 2>/dev/null || echo "${PYENV_ROOT:-${HOME:-}/.pyenv}")
  for python in python3.10 "$pyenv_root"/versions/3.10*/bin/python "$(uv python find 3.10 2>/dev/null)" \
    "$fetched/bin/python" "$fetched"/cpython-3.10*/bin/python; do
    if "$python" -c 'import ensurepip, sys; assert sys.version_info[:2] == (3, 10)' 2>/dev/null; then
      echo "$python"
      return
    fi
  done
  return 1
}

fetch_python() {
  for conda in micromamba mamba conda; do
    if command -v $conda >/dev/null &&
      $conda create --yes --quiet --prefix "$fetched" --override-channels --channel conda-forge python=3.10; then
      return
    fi
  done
  .venv/bin/python -m pip install --quiet uv
  .venv/bin/python -m uv python install --no-bin --install-dir "$fetched" 3.10
}

[ "$(uname -sm)" = "Linux x86_64" ] || skip "they need x86-64 Linux, and this is $(uname -sm)."

if ! cmp -s tests/relay/requirements.txt $environment/requirements.txt; then
  if ! python=$(installed_python); then
    [ "${CI:-}" = true ] || skip "no Python 3.10 was found on PATH, in pyenv or in uv."
    fetch_python
    python=$(installed_python)
  fi
  "$python" -m venv --clear $environment
  $environment/bin/python -m pip install --quiet --requirement tests/relay/requirements.txt
  cp tests/relay/requirements.txt $environment/
fi

# Installed as docs/relay.md tells users to, and tested as installed: the checkout stays off the import path.
$environment/bin/python -m pip install --quiet --no-deps .
PATH=$PWD/$environment/bin:$PWD/.venv/bin:$PATH TOPHUB_LOCATION=NONE \
  exec $environment/bin/pytest --confcutdir=tests/relay --override-ini=pythonpath= -m relay tests/relay "$@"
