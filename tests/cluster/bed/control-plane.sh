#!/bin/bash
# control-plane.sh up | restart-api-server [SECONDS_DOWN] | apply-crd NAME | restore-crds. Run inside the sandbox.
set -euo pipefail; . "$(dirname "$0")/env.sh"
mkdir -p "$S/pki"; cd "$S/pki"

make_credentials() {
  local key=(-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 30)
  openssl req -x509 "${key[@]}" -subj /CN=test-ca -addext keyUsage=keyCertSign -keyout ca.key -out ca.crt
  for pair in server:/CN=server admin:/CN=admin/O=system:masters node:/CN=system:node:node1/O=system:nodes; do
    openssl req -x509 "${key[@]}" -CA ca.crt -CAkey ca.key -subj "${pair#*:}" \
      -keyout "${pair%%:*}.key" -out "${pair%%:*}.crt" -addext basicConstraints=CA:FALSE \
      -addext "subjectAltName=IP:127.0.0.1,IP:$NODE_IP,IP:10.201.0.1,DNS:node1"
  done
  openssl genrsa -out sa.key 2048
  for user in admin node; do
    cat >"$S/$user.conf" <<YAML
apiVersion: v1
kind: Config
current-context: bed
clusters: [{name: bed, cluster: {server: "https://127.0.0.1:6443", certificate-authority: "$PWD/ca.crt"}}]
users: [{name: bed, user: {client-certificate: "$PWD/$user.crt", client-key: "$PWD/$user.key"}}]
contexts: [{name: bed, context: {cluster: bed, user: bed}}]
YAML
  done
}

start_api_server() {
  daemon apiserver kube-apiserver --etcd-servers http://127.0.0.1:2379 --bind-address 0.0.0.0 --secure-port 6443 \
    --advertise-address $NODE_IP --service-cluster-ip-range 10.201.0.0/24 --authorization-mode Node,RBAC \
    --enable-admission-plugins NodeRestriction,OwnerReferencesPermissionEnforcement \
    --client-ca-file ca.crt --tls-cert-file server.crt --tls-private-key-file server.key \
    --service-account-issuer https://kubernetes.default.svc \
    --service-account-key-file sa.key --service-account-signing-key-file sa.key \
    --kubelet-client-certificate admin.crt --kubelet-client-key admin.key --kubelet-certificate-authority ca.crt \
    --kubelet-preferred-address-types InternalIP --feature-gates SizeBasedListCostEstimate=false # it needs a later etcd
  wait_for 90 k get --raw /readyz
}

apply_crd() { k apply --server-side -f "$(TRAINLANE_CRDS=$S/crds crd "$1")" >/dev/null; }

# The CRDs go first, as the garbage collector looks for new types only every 30 s.
start_controllers() {
  for name in "${CRDS[@]}"; do apply_crd "$name"; done
  wait_for 20 k get "$(IFS=,; echo "${CRDS[*]}")"
  daemon controllers kube-controller-manager --kubeconfig "$S/admin.conf" --leader-elect=false --secure-port 0 \
    --service-account-private-key-file sa.key --root-ca-file ca.crt --flex-volume-plugin-dir "$S/flex" \
    --pvclaimbinder-sync-period 1s
}

stop() {
  local pid; pid=$(cat "$S/$1.pid")
  kill -KILL "$pid"; wait_for 10 test ! -e "/proc/$pid"
}

case $1 in
up)
  make_credentials 2>"$W/log/openssl.log"
  cp -rL "$TRAINLANE_CRDS" "$S/crds"
  daemon etcd etcd --data-dir /run/etcd --listen-peer-urls http://127.0.0.1:2380 \
    --listen-client-urls http://127.0.0.1:2379 --advertise-client-urls http://127.0.0.1:2379
  start_api_server
  start_controllers
  daemon scheduler kube-scheduler --kubeconfig "$S/admin.conf" --leader-elect=false --secure-port 0 ;;
restart-api-server) stop apiserver; sleep "${2:-0}"; start_api_server ;;
apply-crd) apply_crd "$2" ;;
restore-crds) stop controllers; start_controllers ;;
esac
