#!/usr/bin/env bash
# pip-install.sh VENV FLAG...: installs into that virtual environment, wherever the user's settings would have pip put
# packages or find them installed. The settings for indexes, proxies and certificates still hold.
set -euo pipefail

unset PIP_TARGET PIP_PREFIX PIP_ROOT
PIP_USER=0 exec "$1/bin/python" -I -m pip install --quiet --disable-pip-version-check "${@:2}"
