#!/bin/bash
# Usage: enclose.sh STATE COMMAND...
# Runs COMMAND in new cgroups and namespaces. When it ends, so does all that it started; then the cgroups and
# the folder STATE are removed.
set -euo pipefail
state=$1
shift

groups=()
clean_up() {
    for group in "${groups[@]}"; do
        # A cgroup stays busy for a moment after its last process.
        for _ in {1..100}; do
            find "$group" -depth -type d -delete 2>/dev/null && break
            sleep 0.1
        done
    done
    rm -rf "$state"
}
trap clean_up EXIT

while IFS=: read -r _ controllers current; do
    [[ $controllers ]] || continue
    parent=/sys/fs/cgroup/${controllers#name=}${current%/}
    group=$parent/$(basename "$state")
    mkdir "$group"
    groups+=("$group")
    if [[ $controllers == cpuset ]]; then
        cp "$parent"/cpuset.{cpus,mems} "$group"
    fi
done </proc/self/cgroup

(
    for group in "${groups[@]}"; do
        echo $BASHPID >"$group/cgroup.procs"
    done
    echo $BASHPID >"$state/pid"
    exec unshare --net --mount --pid --uts --ipc --cgroup --fork --kill-child --mount-proc --propagation private "$@"
)
