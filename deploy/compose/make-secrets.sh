#!/bin/sh
# Makes the secrets that compose.yaml mounts. It keeps those that exist.
set -eu
cd "$(dirname "$0")"
# The folder keeps other users out. The files are open, since each container has its own user.
mkdir -p secrets
chmod 700 secrets
cd secrets
umask 022

keep() { [ -s "$1" ] || printf '%s\n' "$2" > "$1"; }

for name in master.key cache-salt.key audit.key metrics.token vllm.key postgres.password \
    valkey.password minio.password s3.secret guardrails.token mcp.token exporter.token; do
    keep $name "$(openssl rand -hex 32)"
done
keep s3.access exporter
keep postgres.dsn "postgresql://fairgate:$(cat postgres.password)@postgres/fairgate"
keep valkey.url "valkey://:$(cat valkey.password)@valkey"
keep valkey.conf "requirepass $(cat valkey.password)"

# Each certificate is its own authority: a client trusts that one file.
for host in minio guardrails mcp exporter; do
    [ -s $host.crt ] || openssl req -x509 -newkey rsa:2048 -nodes -days 3650 \
        -subj "/CN=$host" -addext "subjectAltName=DNS:$host" \
        -keyout $host.pem -out $host.crt 2> /dev/null
    chmod 644 $host.pem
done
echo "The secrets are in $(pwd). Put your engines' API key into vllm.key."
