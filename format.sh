#!/usr/bin/env bash
# Sorts imports and formats the Python code. With --check it changes nothing, and fails if it would.
set -euo pipefail
cd "$(dirname "$0")"
PATH=$PWD/.venv/bin:$PATH
case "$*" in
  "") ruff check --select I --fix . && ruff format . ;;
  --check) ruff check --select I . && ruff format --check . ;;
  *) echo "usage: format.sh [--check]" >&2 && exit 2 ;;
esac
