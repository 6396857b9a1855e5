#!/bin/sh
# Makes the bucket with Object Lock, and a user for the exporter that cannot delete.
set -eu
export SSL_CERT_FILE=/run/secrets/minio.crt
export MC_HOST_store="https://admin:$(cat /run/secrets/minio.password)@minio:9000"
user=$(cat /run/secrets/s3.access)

mc ready store
mc mb --with-lock --ignore-existing store/fairgate-audit
mc admin user add store "$user" "$(cat /run/secrets/s3.secret)"
mc admin policy create store exporter /etc/fairgate/exporter-policy.json
mc admin policy attach store exporter --user "$user"
