# The first process of a test host. It has nothing in /tmp, /run or root's home but the folders named after $2.
set -eu
lab=$1 name=$2
shift 2
hostname "$name"
ip link set lo up
for file in hosts passwd group nsswitch.conf ssh/ssh_config; do mount --bind "$lab/etc/${file##*/}" "/etc/$file"; done
mount -t tmpfs tmpfs /mnt
for kept in "$@"; do mkdir -p "/mnt$kept" && mount --rbind "$kept" "/mnt$kept"; done
for private in /tmp /run /dev/shm /root /home ${HIDDEN:-}; do mkdir -p "$private" && mount -t tmpfs tmpfs "$private"; done
for kept in "$@"; do mkdir -p "$kept" && mount --rbind "/mnt$kept" "$kept"; done
mkdir -m 755 /run/sshd
echo up
read -r _ # until the tests end; every process here then ends with this one
