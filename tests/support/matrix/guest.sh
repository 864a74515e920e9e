#!/bin/bash
# Usage: guest.sh ROOT MACHINE
# Boots the Debian tree ROOT with cgroup v2, by the emulator and kernel in the tree MACHINE, and runs `flowcage doctor`
# against its Docker and its Podman. Start it in namespaces of its own: the guest's engines listen on that loopback.
set -euo pipefail
root=$1 machine=$2
state=$(mktemp -d)
trap 'rm -rf "$state"' EXIT
in_machine() {
    bwrap --ro-bind "$machine" / --dev /dev --proc /proc --tmpfs /tmp --bind "$state" /mnt --chdir /mnt \
        --setenv PATH /usr/sbin:/usr/bin "$@"
}

cp -a "$root" "$state/root"
cp -a "$machine/usr/lib/modules" "$state/root/usr/lib"
kernel=$(ls "$machine/usr/lib/modules")
cat >"$state/root/init" <<'END'
#!/bin/bash
export PATH=/usr/sbin:/usr/bin HOME=/run
mount -t proc proc /proc
mount -t sysfs sysfs /sys
mount -t cgroup2 cgroup2 /sys/fs/cgroup
# As under systemd. From the root group, dockerd finds no swap controller.
echo +cpu +cpuset +memory +pids >/sys/fs/cgroup/cgroup.subtree_control
mkdir /sys/fs/cgroup/init
echo $$ >/sys/fs/cgroup/init/cgroup.procs
mount -t tmpfs tmpfs /run
mount --mkdir -t tmpfs tmpfs /dev/shm
mount --mkdir -t devpts devpts /dev/pts
modprobe -a overlay virtio_pci virtio_net
ip link set lo up
ip link set eth0 up
ip address add 10.0.2.15/24 dev eth0
# By itself, since dockerd would not wait as long as it takes here.
containerd &
until [[ -S /run/containerd/containerd.sock ]]; do sleep 1; done
dockerd --host tcp://10.0.2.15:2375 --tls=false --containerd /run/containerd/containerd.sock --bridge=none \
    --pidfile /run/docker.pid --exec-root /run/docker \
    --iptables=false --ip6tables=false --userland-proxy=false &
podman --cgroup-manager cgroupfs --events-backend file system service --time 0 tcp://10.0.2.15:2376 &
wait
END
chmod +x "$state/root/init"
in_machine depmod -b root/usr "$kernel"
in_machine mke2fs -q -t ext4 -d root disk 4G >&2

ip link set lo up
in_machine qemu-system-x86_64 -accel tcg -cpu max -m 2G -nodefaults -display none -no-reboot -serial file:console \
    -kernel "/boot/vmlinuz-$kernel" -append "root=/dev/nvme0n1 rootwait rw init=/init console=ttyS0 quiet panic=-1" \
    -drive file=disk,format=raw,if=none,id=disk,cache=unsafe -device nvme,drive=disk,serial=disk \
    -netdev user,id=net,restrict=on,hostfwd=tcp:127.0.0.1:2375-:2375,hostfwd=tcp:127.0.0.1:2376-:2376 \
    -device virtio-net-pci,netdev=net,romfile= &

printf 'store = false\n[sandbox.docker]\ndaemon_timeout = 300\n' >"$state/flowcage.toml"
unset DOCKER_CONTEXT DOCKER_TLS_VERIFY DOCKER_CERT_PATH
for port in 2375 2376; do
    until curl --silent --fail --noproxy '*' --max-time 20 "http://127.0.0.1:$port/_ping" >/dev/null; do
        if ((SECONDS > 900)) || ! kill -0 $! 2>/dev/null; then
            tail -n 30 "$state/console" >&2
            echo "the guest's engines did not start"
            exit 1
        fi
        sleep 3
    done
done
status=0
for port in 2375 2376; do
    DOCKER_HOST=tcp://127.0.0.1:$port flowcage doctor --config "$state/flowcage.toml" | tee -a "$state/said" || status=1
done
[[ $(grep -c 'cgroup v2' "$state/said") == 2 ]] || status=1
echo "$(grep -c '^ok' "$state/said") checks passed, $(grep -c '^FAIL' "$state/said") failed"
exit $status
