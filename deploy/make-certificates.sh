#!/bin/sh
# Makes the certificates for mutual TLS in a lab. Usage: make-certificates.sh DIRECTORY NODE...
#
# It writes ca.pem, client.pem and client.key, and NODE.pem and NODE.key for each node, which is the
# host name or IP address by which clients call it. Files that exist are kept, so run it again to
# add a node. To renew a certificate, delete its .pem first. ca.key signs them all: keep it private.
set -eu

days=825

if [ $# -lt 2 ]; then
    echo "Usage: $0 DIRECTORY NODE..." >&2
    exit 2
fi
directory=$1
shift
for node; do
    case $node in
    "" | ca | client | [.-]* | *[!A-Za-z0-9.:-]* | *.*:* | *[g-zG-Z-]*:*)
        echo "$0: '$node' cannot name a node. Give a host name or an IP address, without a port." >&2
        exit 2
        ;;
    esac
done
umask 077
mkdir -p -- "$directory"
cd -- "$directory"

# Usage: issue NAME DAYS OPTION...
issue() {
    name=$1 lifetime=$2
    shift 2
    [ ! -e "$name.pem" ] || return 0
    [ -e "$name.key" ] || openssl genpkey -algorithm EC -pkeyopt ec_paramgen_curve:P-256 -out "$name.key"
    openssl req -x509 -config /dev/null -key "$name.key" -out "$name.pem" -days "$lifetime" \
        -subj "/O=gpustat-svc/CN=$(printf %.64s "$name")" "$@"
    chmod 644 "$name.pem"
    echo "Made $directory/$name.pem"
}

issue ca 3650 -addext basicConstraints=critical,CA:TRUE -addext keyUsage=critical,keyCertSign
issue client $days -CA ca.pem -CAkey ca.key -addext extendedKeyUsage=clientAuth
for node; do
    case $node in
    *:*) kind=IP ;;
    *[!0-9.]*) kind=DNS ;;
    *) kind=IP ;;
    esac
    # The loopback names let users on the node itself take leases at 127.0.0.1.
    issue "$node" $days -CA ca.pem -CAkey ca.key -addext extendedKeyUsage=serverAuth \
        -addext "subjectAltName=$kind:$node,DNS:localhost,IP:127.0.0.1"
done
