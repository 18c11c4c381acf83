#!/usr/bin/env bash
# install-packages.sh GROUP...: installs the Debian or Ubuntu packages of these groups that are missing.
set -euo pipefail

declare -A groups=(
    [build]="ca-certificates gcc libc6-dev pkg-config libcjson-dev libcurl4-openssl-dev libgnutls28-dev
             libmicrohttpd-dev libpcre2-dev libutf8proc-dev libyaml-dev"
    [test]="curl dpkg-dev groff-base libcriterion-dev procps systemd"
    [deb]="dpkg-dev"
    [roots]="debootstrap git lintian"
    [cuda]="g++"
    [python]="python3 python3-venv"
    [fuzz]="clang-14 libclang-rt-14-dev libomp-14-dev"
    [ops]="chromium chromium-driver fonts-dejavu-core prometheus"
    [lint]="clang-format-14 clang-tidy-14 libomp-14-dev shellcheck"
)

is_installed() {
    [[ $(dpkg-query --show --showformat '${db:Status-Status}' "$1" 2>/dev/null) == installed* ]]
}

# Another flavour of libcurl's headers conflicts with ours, and serves as well.
is_present() {
    is_installed "$1" && return
    [[ $1 == libcurl* ]] && { is_installed libcurl4-gnutls-dev || is_installed libcurl4-nss-dev; }
}

if ! command -v apt-get >/dev/null; then
    for group in "$@"; do
        echo "No apt-get here; assuming the equivalents of: $(xargs <<<"${groups[$group]}")" >&2
    done
    exit 0
fi

missing=()
for group in "$@"; do
    for package in ${groups[$group]}; do
        is_present "$package" || [[ " ${missing[*]} " == *" $package "* ]] || missing+=("$package")
    done
done
((${#missing[@]})) || exit 0

as_root=()
if ((EUID != 0)); then
    echo "Missing packages: ${missing[*]}"
    if ! { command -v sudo >/dev/null && sudo true; }; then
        echo "They need root. Have this run as root, and then try again:" >&2
        echo "    apt-get update && apt-get install --no-install-recommends ${missing[*]}" >&2
        exit 1
    fi
    as_root=(sudo)
fi

echo "Installing ${missing[*]}"
apt=("${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get -qq -o DPkg::Lock::Timeout=300)
"${apt[@]}" update || echo "Some package lists could not be updated; going on with the rest." >&2
"${apt[@]}" install --yes --no-install-recommends "${missing[@]}"
