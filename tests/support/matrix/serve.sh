#!/bin/bash
# Usage: serve.sh ENGINE ROOT STATE COMMAND...
# Starts docker, gvisor or podman from the Debian tree ROOT, and runs COMMAND against it. Start it under enclose.sh:
# the two then share pids, a loopback and a temporary folder, as on a user's machine, and reach nothing else.
set -euo pipefail
engine=$1 root=$2 state=$3
shift 3
socket=$state/engine.sock

dockerd=(dockerd --host "unix://$socket" --pidfile /run/docker.pid --exec-root /run/docker --bridge=none
    --iptables=false --ip6tables=false --ip-forward=false --ip-masq=false --userland-proxy=false
    --storage-driver=overlay2)
case $engine in
docker) daemon=("${dockerd[@]}") ;;
gvisor) daemon=("${dockerd[@]}" --config-file "$state/daemon.json") ;;
podman) daemon=(podman --cgroup-manager cgroupfs --events-backend file system service --time 0 "unix://$socket") ;;
esac
# Without --network=none, this runsc mistakes a container's network namespace for the machine's, and refuses.
cat >"$state/daemon.json" <<'END'
{"default-runtime": "runsc", "runtimes": {"runsc": {"path": "/usr/bin/runsc", "runtimeArgs": ["--network=none"]}}}
END
# Podman would ask for higher limits than we may grant, and for a setting in the read-only /proc/sys.
cat >"$state/containers.conf" <<'END'
[containers]
default_sysctls = []
default_ulimits = ["nofile=4096:4096", "nproc=4096:4096"]
END
printf '[[registry]]\nlocation = "127.0.0.1"\ninsecure = true\n' >"$state/registries.conf"

enter_root() {
    mount --bind "$root" "$root"
    cd "$root"
    for folder in run tmp dev; do mount -t tmpfs tmpfs $folder; done
    mount --mkdir --bind "$state" "./$state"
    mount --bind "$state/lib" var/lib
    # As on Fedora, Podman is to give every container the machine's subscription keys. The tests look for them.
    mkdir run/keys
    echo CANARY >run/keys/subscription
    echo /run/keys:/run/secrets >etc/containers/mounts.conf
    mount -t proc proc proc
    # Or a daemon would change settings of the whole machine.
    mount --bind -o ro proc/sys proc/sys
    mount -t sysfs -o ro sysfs sys
    mount -t tmpfs tmpfs sys/fs/cgroup
    for controllers in $(cut -d: -f2 /proc/self/cgroup); do
        mount --mkdir -t cgroup -o "$controllers" cgroup "sys/fs/cgroup/${controllers#name=}"
    done
    cp -a /dev/{null,zero,full,random,urandom,tty} dev
    mkdir dev/shm
    mount --mkdir -t devpts -o newinstance,ptmxmode=666 devpts dev/pts
    ln -s pts/ptmx dev/ptmx
    ln -s /proc/self/fd dev/fd
    # Not chroot, which a runtime would step out of as it enters a container.
    pivot_root . mnt
    hash -r
    umount --lazy /mnt
    mount --make-rshared /
}

mkdir "$state"/{lib,tmp}
ip link set lo up
# The proxy is for the tests to look for in containers. Nothing here uses FTP.
env -i ftp_proxy=http://CANARY@127.0.0.1:9 PATH=/usr/sbin:/usr/bin HOME=/run root="$root" state="$state" \
    CONTAINERS_CONF_OVERRIDE="$state/containers.conf" CONTAINERS_REGISTRIES_CONF="$state/registries.conf" \
    unshare --mount bash -ec "$(declare -f enter_root); enter_root; exec \"\$@\"" - "${daemon[@]}" &>"$state/log" &
until [[ -S $socket ]]; do
    kill -0 $! 2>/dev/null || { cat "$state/log" >&2; exit 1; }
    sleep 0.2
done
unset DOCKER_CONTEXT DOCKER_TLS_VERIFY DOCKER_CERT_PATH
DOCKER_HOST=unix://$socket TMPDIR=$state/tmp XDG_STATE_HOME=$state/home XDG_CONFIG_HOME=$state/home "$@"
