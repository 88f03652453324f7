#!/bin/sh
# Makes a private certificate authority, a server certificate and one token for each role.
#
#   make-secrets.sh NEW_FOLDER [HOST_NAME...]
#
# The certificate is good for a year, for the names given, localhost and 127.0.0.1.
set -euf

if [ $# -eq 0 ] || [ -e "$1" ]; then
    echo "usage: $0 NEW_FOLDER [HOST_NAME...]  (the folder must not exist)" >&2
    exit 2
fi
folder=$1
shift
names="DNS:localhost,IP:127.0.0.1"
for name; do
    case $name in
    "" | *[!A-Za-z0-9.*-]*)
        echo "$0: a host name holds only letters, digits, dots, dashes and *" >&2
        exit 2
        ;;
    *[!0-9.]*) names="$names,DNS:$name" ;;
    *) names="$names,IP:$name" ;;
    esac
done

umask 077
mkdir -- "$folder"
cd -- "$folder"

certificate() {
    said=$(openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -noenc "$@" 2>&1) || {
        echo "$said" >&2
        exit 1
    }
}
certificate -days 3650 -subj "/CN=ps-server authority" -keyout ca.key -out ca.crt
certificate -days 365 -subj "/CN=ps-server" -keyout tls.key -out tls.crt -CA ca.crt -CAkey ca.key \
    -addext "basicConstraints=critical,CA:FALSE" -addext "subjectAltName=$names"

for role in read write admin; do
    openssl rand -hex 32 >"$role.token"
    echo "$role:$(cat "$role.token")" >>tokens
done
openssl rand -hex 16 >grafana.password

# Compose mounts these as they are, for users other than their owner. The folder keeps others out.
chmod 644 ca.crt tls.crt tls.key tokens grafana.password
