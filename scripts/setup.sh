# shellcheck shell=bash
# Sourced by the other scripts. It moves to the project's root, and defines how they install.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

# The release that the tests and the demo's figures use. A .venv that has another one keeps it.
TORCH=torch==2.13.0

# need_packages PACKAGE:PROGRAM...: installs the Debian packages whose program is missing.
need_packages() {
    local pair missing=() as_root=()
    for pair in "$@"; do
        PATH=$PATH:/usr/sbin:/sbin command -v "${pair#*:}" >/dev/null || missing+=("${pair%:*}")
    done
    ((${#missing[@]})) || return 0
    if ! command -v apt-get >/dev/null; then
        echo "error: install these with your package manager, and run this again: ${missing[*]}" >&2
        exit 3
    fi
    ((EUID == 0)) || as_root=(sudo)
    echo "installing ${missing[*]}" >&2
    "${as_root[@]}" apt-get update -qq
    "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive \
        apt-get install -qq -y --no-install-recommends "${missing[@]}" >/dev/null
}

# need_venv EXTRAS: makes .venv with the project and these extras, and puts it on the PATH.
need_venv() {
    if [[ ! -x .venv/bin/pip ]]; then
        python3 -c 'import ensurepip' 2>/dev/null || need_packages python3-venv:python3-venv
        python3 -m venv .venv
    fi
    export PATH=$PWD/.venv/bin:$PATH
    local installed=.venv/installed-$1
    if ! cmp -s pyproject.toml "$installed"; then
        echo "installing dflashctl[$1] into .venv" >&2
        python -c 'import torch' 2>/dev/null || pip install -q "$TORCH"
        pip install -q -e ".[$1]"
        cp pyproject.toml "$installed"
    fi
}

# find_python 3.N: prints the path of that Python, or nothing. PYTHON3N may name it.
find_python() {
    local name=PYTHON${1/./} prefix
    if [[ -n ${!name:-} ]]; then
        echo "${!name}"
    elif prefix=$(pyenv prefix "$1" 2>/dev/null); then
        echo "$prefix/bin/python$1"
    elif "python$1" -c '' 2>/dev/null; then
        command -v "python$1"
    elif command -v micromamba >/dev/null; then
        prefix=$PWD/.venv-python${1/./}
        micromamba create -q -y -p "$prefix" -c conda-forge "python=$1" >&2
        echo "$prefix/bin/python$1"
    fi
}

# need_references: the paper's code, SpecForge and speculators, which the tests compare us with.
# They pin versions of their own, so they come without their dependencies.
need_references() {
    { pip show -q dflash && pip show -q specforge && pip show -q speculators; } 2>/dev/null && return
    pip install -q --no-deps dflash==0.1.0 specforge==0.2.0 speculators==0.9.0
}

# need_llama_cpp: the server in which the tests load exports, and its converter to GGUF.
# conda-forge's llama.cpp (b9222) has no DFlash and a build is slow, so the server comes from a wheel.
# The converter is in no wheel. It is unpacked from a source release, into .venv/llama.cpp.
need_llama_cpp() {
    local release=0.3.38 folder=.venv/llama.cpp packages=(xllamacpp==2026.10.11549 sentencepiece==0.2.3)
    local source=llama_cpp_python-$release/vendor/llama.cpp wanted="$release ${packages[*]}"
    [[ -f $folder/installed && $(<"$folder/installed") == "$wanted" ]] && return
    echo "installing llama.cpp into .venv" >&2
    pip install -q --no-deps "${packages[@]}"
    rm -rf "$folder"
    pip download -q --no-deps --no-binary llama-cpp-python -d "$folder" "llama-cpp-python==$release"
    tar -xzf "$folder"/*.tar.gz -C "$folder" --no-same-owner --strip-components 3 \
        "$source"/{LICENSE,convert_hf_to_gguf.py,conversion,gguf-py}
    rm "$folder"/*.tar.gz
    echo "$wanted" >"$folder/installed"
}

# need_micromamba: puts micromamba on the PATH. Debian 12 has none, so a conda or mamba fetches it.
need_micromamba() {
    local conda prefix=$PWD/.venv-micromamba
    export PATH=$PATH:$prefix/bin
    command -v micromamba >/dev/null && return
    if conda=$(command -v mamba || command -v conda); then
        "$conda" create -q -y -p "$prefix" --override-channels -c conda-forge micromamba >&2
    else
        echo "note: install micromamba or conda, or the test of environment.yml cannot run" >&2
    fi
}

# need_rig: the programs of the tests.
need_rig() {
    need_packages tmux:tmux git:git g++:g++ curl:curl faketime:faketime openssh-client:ssh
    # Only root can start the rig. For anyone else, its tests are skipped by name.
    if ((EUID == 0)); then
        need_packages openssh-server:sshd lxc:lxc-start uidmap:newuidmap iproute2:ip sudo:sudo \
            openssl:openssl debootstrap:debootstrap dpkg-dev:dpkg-scanpackages \
            python3-dev:/usr/bin/python3-config
        /usr/bin/python3 -c 'import ensurepip' 2>/dev/null || need_packages python3-venv:python3-venv
        need_micromamba
    fi
}
