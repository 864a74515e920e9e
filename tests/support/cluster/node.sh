#!/bin/bash
# Usage: node.sh STATE TOOLS PYTHON, as the first process of the namespaces that enclose.sh makes.
# Runs a one-node cluster until stdin ends, so it cannot outlive the tests even if they are killed.
set -euo pipefail
[[ $$ == 1 ]] || { echo "node.sh changes mounts and the network: start it through enclose.sh" >&2; exit 1; }
state=$1 tools=$2 python=$3
here=$(dirname "$(realpath "$0")")
export PATH=$tools/bin:$PATH KUBECONFIG=$state/admin.kubeconfig HOME=$state
cd "$state"

set_up_network() {
    hostname node1
    ip link set lo up
    ip address add 10.200.0.1/32 dev lo
    # The address of the `kubernetes` Service. Holding it here saves running kube-proxy.
    ip address add 10.202.0.1/32 dev lo
    echo 1 >/proc/sys/net/ipv4/ip_forward
}

protect_kernel_settings() {
    mount --bind -o ro /proc/sys /proc/sys
    # Kubelet sets these for the whole machine unless they already read as it wants, so show it plain files.
    for setting in vm/overcommit_memory=1 vm/panic_on_oom=0 kernel/panic=10 kernel/panic_on_oops=1 \
        kernel/keys/root_maxkeys=1000000 kernel/keys/root_maxbytes=25000000; do
        file=$(mktemp -p "$state")
        echo "${setting#*=}" >"$file"
        mount --bind -o ro "$file" "/proc/sys/${setting%=*}"
    done
}

hide_the_machine() {
    umount --recursive --lazy /sys
    mount -t sysfs -o ro sysfs /sys
    mount -t tmpfs tmpfs /sys/fs/cgroup
    while IFS=: read -r _ controllers _; do
        [[ $controllers ]] || continue
        mount --mkdir -t cgroup -o "$controllers" cgroup "/sys/fs/cgroup/${controllers#name=}"
    done </proc/self/cgroup
    mkdir lib log
    mount --bind lib /var/lib
    mount --bind log /var/log
    mount -t tmpfs tmpfs /run
    mount --make-rshared /
    ln -s "$state" /run/state
    mkdir /run/cni-plugins
    ln -s "$tools"/lib/cni/* /run/cni-plugins
    printf '#!/bin/sh\nexec "%s" -IS "%s"\n' "$python" "$here/policy.py" >/run/cni-plugins/policy
    chmod +x /run/cni-plugins/policy
    install -D "$here/bridge.conflist" /run/cni-config/bridge.conflist
}

issue_certificate() {
    openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -noenc -days 2 -keyout "$1.key" -out "$1.crt" \
        "${@:2}" 2>/dev/null
}

make_keys() {
    signed=(-CA ca.crt -CAkey ca.key -addext basicConstraints=CA:FALSE)
    issue_certificate ca -subj /CN=flowcage-tests -addext keyUsage=keyCertSign
    issue_certificate server -subj /CN=server "${signed[@]}" -addext subjectAltName=IP:127.0.0.1,IP:10.202.0.1
    issue_certificate admin -subj /O=system:masters/CN=admin "${signed[@]}"
    openssl genrsa -out accounts.key 2048
    kubectl config set-cluster test --server https://127.0.0.1 --certificate-authority ca.crt
    kubectl config set-credentials admin --client-certificate admin.crt --client-key admin.key
    kubectl config set-context test --cluster test --user admin
    kubectl config use-context test
}

start() {
    "$@" >"/var/log/$1.log" 2>&1 &
}

wait_for() {
    for _ in {1..240}; do
        "$@" &>/dev/null && return
        sleep 0.5
    done
    echo "gave up waiting for: $*"
    tail -n 15 /var/log/*.log
    exit 1
}

start_cluster() {
    start containerd --config "$here/containerd.toml"
    start etcd --data-dir /run/etcd
    start kube-apiserver --etcd-servers http://127.0.0.1:2379 --secure-port 443 --advertise-address 10.200.0.1 \
        --service-cluster-ip-range 10.202.0.0/24 --authorization-mode RBAC --client-ca-file ca.crt \
        --tls-cert-file server.crt --tls-private-key-file server.key \
        --service-account-key-file accounts.key --service-account-signing-key-file accounts.key \
        --service-account-issuer https://kubernetes.default.svc --kubelet-preferred-address-types InternalIP \
        --kubelet-client-certificate admin.crt --kubelet-client-key admin.key \
        --feature-gates MutatingAdmissionPolicy=true --runtime-config admissionregistration.k8s.io/v1beta1=true
    wait_for ctr version
    for image in *.tar; do
        ctr --namespace k8s.io images import "$image"
    done
    wait_for kubectl get --raw /readyz
    start kube-controller-manager --kubeconfig "$KUBECONFIG" --leader-elect=false --secure-port 0 \
        --service-account-private-key-file accounts.key --root-ca-file ca.crt --flex-volume-plugin-dir /var/lib/flex
    start kube-scheduler --kubeconfig "$KUBECONFIG" --leader-elect=false --secure-port 0
    start kubelet --kubeconfig "$KUBECONFIG" --config "$here/kubelet.yaml" --node-ip 10.200.0.1
    "$python" -IS "$here/provisioner.py" "$state/volumes" >/var/log/provisioner.log 2>&1 &
    wait_for kubectl get storageclass folders
    wait_for kubectl wait node/node1 --for condition=Ready --timeout 1s
    wait_for kubectl get serviceaccount default
    wait_for node_is_untainted
}

node_is_untainted() {
    [[ $(kubectl get node node1 --output 'jsonpath=taints:{.spec.taints}') == taints: ]]
}

{
    set_up_network
    protect_kernel_settings
    hide_the_machine
    make_keys
    start_cluster
} >&2
echo ready
read -r _ || true
