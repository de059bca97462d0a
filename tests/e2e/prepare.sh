#!/usr/bin/env bash
# Downloads what the end-to-end tests run, into one directory. Usage: prepare.sh DIRECTORY
#
#   node/      A Debian 13 root with systemd, containerd, podman, runc and runsc.
#   base.tar   A root with Python, which stands for the image python:3.13-slim.
#   wheels/    The project's dependencies for that Python, so that the tests need no network.
#   tools/     etcd, Helm and the programs of Kubernetes.
#
# Parts that exist are kept. It needs root, apt and micromamba, and installs nothing on this machine.
set -euo pipefail
source=$(cd "$(dirname "$0")/../.." && pwd)
mkdir -p "$1"
cd "$1"

bootstrap() {
    if [ ! -d mmdebstrap ]; then
        apt-get download -qq mmdebstrap
        dpkg-deb --extract mmdebstrap_*.deb mmdebstrap
        rm mmdebstrap_*.deb
    fi
    PATH="$PWD/mmdebstrap/usr/bin:$PATH" unshare --mount --pid --fork --mount-proc \
        mmdebstrap --quiet --mode=root "$@"
}

python=python3,python3-venv,python-is-python3,ca-certificates,libstdc++6
if [ ! -e base.tar ]; then
    bootstrap --variant=essential --include=$python trixie partial.tar
    mv partial.tar base.tar
fi
if [ ! -d node ]; then
    rm -rf partial
    engines=containerd,runc,runsc,podman,buildah,containernetworking-plugins,catatonit
    system=systemd,systemd-sysv,dbus,iptables,iproute2,procps,mount,openssl
    bootstrap --variant=apt --include=$python,$engines,$system trixie partial
    mv partial node
fi
if [ ! -d tools ]; then
    micromamba create --yes --quiet --prefix "$PWD/tools" --channel conda-forge etcd=3.4.16 \
        kubernetes=1.34.3 kubernetes-helm=4.2.0
fi
if ! cat "$source/pyproject.toml" "$source/deploy/constraints.txt" | cmp --silent - wheels/inputs; then
    rm -rf wheels
    "$source/.venv/bin/pip" download --quiet --dest wheels --python-version 3.13 --only-binary :all: \
        --constraint "$source/deploy/constraints.txt" "$source[extender]" hatchling
    cat "$source/pyproject.toml" "$source/deploy/constraints.txt" >wheels/inputs
fi
