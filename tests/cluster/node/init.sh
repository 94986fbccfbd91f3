# The first process of the node's namespaces, which starts all the others.
# Usage: init.sh FOLDER CNI_PLUGINS KUBERNETES_VERSION WAIT_COMMAND...
set -eu
[ $$ = 1 ] && ! grep -q '^ *0 *0 ' /proc/self/uid_map || { echo "This runs only in new namespaces." >&2; exit 1; }
folder=$1 version=$3
address=10.244.0.1

mount --make-rshared /
mount -t tmpfs tmpfs /run
mount --bind "$folder/lib" /var/lib
mount --bind "$folder/log" /var/log
cd /var/lib/node
ln -s "$2" cni-plugins
shift 3
export HOME=$PWD
hostname node

ip link set lo up
# A bridge without an address of its own would take that of a pod, and change it when the pod ends.
ip link add cni0 address 02:00:00:00:00:01 type bridge
ip address add $address/16 dev cni0
ip link set cni0 up
ip route add default dev cni0
echo 1 > /proc/sys/net/ipv4/ip_forward
echo 1 > /proc/sys/net/bridge/bridge-nf-call-iptables

kubeadm="--kubernetes-version=$version --cert-dir=$PWD/pki --apiserver-advertise-address=$address"
kubeadm init phase certs all $kubeadm
kubeadm init phase kubeconfig all $kubeadm --kubeconfig-dir="$PWD"

start() {
  "$@" < /dev/null > "/var/log/$1.log" 2>&1 &
  echo $! > "$1.pid"
}
start containerd --config=containerd.toml
start etcd --data-dir=etcd --listen-client-urls=http://127.0.0.1:2379 --advertise-client-urls=http://127.0.0.1:2379
start kube-apiserver --etcd-servers=http://127.0.0.1:2379 --advertise-address=$address \
  --service-cluster-ip-range=10.96.0.0/12 --authorization-mode=Node,RBAC --client-ca-file=pki/ca.crt \
  --tls-cert-file=pki/apiserver.crt --tls-private-key-file=pki/apiserver.key \
  --kubelet-client-certificate=pki/apiserver-kubelet-client.crt --kubelet-client-key=pki/apiserver-kubelet-client.key \
  --kubelet-preferred-address-types=InternalIP \
  --service-account-issuer=https://kubernetes.default.svc.cluster.local \
  --service-account-key-file=pki/sa.pub --service-account-signing-key-file=pki/sa.key \
  --proxy-client-cert-file=pki/front-proxy-client.crt --proxy-client-key-file=pki/front-proxy-client.key \
  --requestheader-client-ca-file=pki/front-proxy-ca.crt --requestheader-allowed-names=front-proxy-client \
  --requestheader-username-headers=X-Remote-User --requestheader-group-headers=X-Remote-Group \
  --requestheader-extra-headers-prefix=X-Remote-Extra-
until kubectl --kubeconfig=super-admin.conf get --raw=/readyz > /dev/null 2>&1; do
  kill -0 "$(cat kube-apiserver.pid)"
  sleep 1
done
# kube-apiserver calls the kubelet as a member of this group.
kubectl --kubeconfig=super-admin.conf create clusterrolebinding kubeadm:cluster-admins \
  --clusterrole=cluster-admin --group=kubeadm:cluster-admins

# This is the only node, so no pod would stay ready if it were marked as lost while its kubelet is stopped.
start kube-controller-manager --kubeconfig=controller-manager.conf --leader-elect=false --secure-port=0 \
  --use-service-account-credentials --service-account-private-key-file=pki/sa.key --root-ca-file=pki/ca.crt \
  --flex-volume-plugin-dir="$PWD/volume-plugins" --node-monitor-grace-period=10m
start kube-scheduler --kubeconfig=scheduler.conf --leader-elect=false --secure-port=0
start kubelet --kubeconfig=kubelet.conf --config=kubelet.yaml --node-ip=$address
start kube-proxy --kubeconfig=super-admin.conf --proxy-mode=nftables --cluster-cidr=10.244.0.0/16 \
  --conntrack-max-per-core=0 --conntrack-tcp-timeout-established=0 --conntrack-tcp-timeout-close-wait=0
start coredns -conf Corefile
touch started

# The shell stays the first process, so that it reaps orphans.
"$@"
exit
