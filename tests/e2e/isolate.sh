#!/bin/bash
# Builds the root of a box, and runs its first process. box.py starts this in new namespaces.
# Usage: isolate.sh DOWNLOADS SHARED OWN CGROUP_VERSION COMMAND...
set -euo pipefail
downloads=$1 shared=$2 own=$3 cgroup_version=$4
shift 4
root=$own/root

attach() { # SOURCE PATH_IN_THE_BOX [OPTIONS]
    mkdir -p "$1" "$root$2"
    mount --bind -o "${3:-rw}" "$1" "$root$2"
}

mount_files() {
    mkdir -p "$root" "$own/upper" "$own/work"
    mount -t overlay overlay -o "lowerdir=$downloads/node,upperdir=$own/upper,workdir=$own/work" "$root"
    attach "$downloads" /downloads ro
    attach "$shared/opt" /opt
    attach "$own/machine" /machine
    # Engines put overlays of their own in these, which they cannot do on top of another.
    attach "$own/lib" /var/lib
    attach "$own/log" /var/log
    mount -t tmpfs -o mode=755 tmpfs "$root/run"
    mount -t tmpfs tmpfs "$root/tmp"
    : >"$root/etc/resolv.conf"
    echo "127.0.0.1 localhost node1" >"$root/etc/hosts"
    echo node1 >"$root/etc/hostname"
}

make_devices() {
    mount -t tmpfs -o mode=755 tmpfs "$root/dev"
    cp --archive /dev/{null,zero,full,random,urandom,tty} "$root/dev"
    # Whatever the box writes to its console or its kernel log is discarded.
    cp --archive /dev/null "$root/dev/console"
    cp --archive /dev/null "$root/dev/kmsg"
    mknod -m 666 "$root/dev/nvidia0" c 195 0
    mknod -m 666 "$root/dev/nvidiactl" c 195 255
    mknod -m 666 "$root/dev/nvidia-uvm" c 511 0
    mkdir "$root"/dev/{pts,shm}
    mount -t devpts -o newinstance,ptmxmode=666 devpts "$root/dev/pts"
    ln -s pts/ptmx /proc/self/fd "$root/dev"
    ln -s fd/0 "$root/dev/stdin"
}

mount_kernel_files() {
    mount -t proc proc "$root/proc"
    echo 1 >"$root/proc/sys/net/ipv4/ip_forward" # This setting belongs to the box's own network.
    for path in "$root"/proc/{sys,sysrq-trigger,irq,bus}; do
        if [ -e "$path" ]; then mount --bind -o ro "$path" "$path"; fi
    done
    mount -t sysfs -o ro sysfs "$root/sys"
    # In the new cgroup namespace, these mounts begin at the box's own cgroups.
    if [ "$cgroup_version" = 2 ]; then
        mount -t cgroup2 cgroup2 "$root/sys/fs/cgroup"
        return
    fi
    mount -t tmpfs -o mode=755 tmpfs "$root/sys/fs/cgroup"
    for controllers in $(cut -d: -f2 "$root/proc/self/cgroup"); do
        mkdir "$root/sys/fs/cgroup/${controllers#name=}"
        mount -t cgroup -o "${controllers/name=/none,name=}" cgroup "$root/sys/fs/cgroup/${controllers#name=}"
    done
}

mount_files
make_devices
mount_kernel_files
hostname node1
mkdir "$root/outside"
cd "$root"
pivot_root . outside
cd /
hash -r
umount --lazy /outside
mount --make-rshared /
ip link set lo up
touch /run/box-is-ready
exec "$@"
