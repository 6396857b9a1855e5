# Every container reads this file, and is given only the secrets that it needs.

listen       = "0.0.0.0:8080"
admin_listen = "0.0.0.0:8081"
state_dir    = "/var/lib/fairgate"

master_key_file     = "/run/secrets/master.key"
cache_salt_key_file = "/run/secrets/cache-salt.key"
metrics_token_file  = "/run/secrets/metrics.token"

log { format = "json" }

store {
  kind     = "postgres"
  dsn_file = "/run/secrets/postgres.dsn"
}
valkey { url_file = "/run/secrets/valkey.url" }

org "example" {
  share = 1
  team "research" {}
}

pool "gpus" { capacity = 256 }

model "chat" {
  upstream_model = "Qwen/Qwen3-8B"
  pool           = "gpus"
  key_file       = "/run/secrets/vllm.key"
  upstream "node-1" { base_url = "http://host.docker.internal:8000" }
}

guardrail "secrets" {
  type  = "hide_secrets"
  teams = ["research"]
}

# mcp_server "docs" { url = "https://mcp.example.org/docs/mcp" }

audit {
  signing_key_file = "/run/secrets/audit.key"
  anchor           = "archive"
}

export "archive" {
  kind            = "s3"
  endpoint        = "https://minio:9000"
  ca_file         = "/run/secrets/minio.crt"
  bucket          = "fairgate-audit"
  path_style      = true
  access_key_file = "/run/secrets/s3.access"
  secret_key_file = "/run/secrets/s3.secret"
  lock_mode       = "COMPLIANCE"
  retention       = "8760h"
}

sidecar "guardrails" {
  urls        = ["https://guardrails:9000"]
  token_file  = "/run/secrets/guardrails.token"
  ca_file     = "/run/secrets/guardrails.crt"
  gateway_url = "http://gateway:8080"
}

sidecar "mcp" {
  urls       = ["https://mcp:9000"]
  token_file = "/run/secrets/mcp.token"
  ca_file    = "/run/secrets/mcp.crt"
}

sidecar "exporter" {
  urls       = ["https://exporter:9000"]
  token_file = "/run/secrets/exporter.token"
  ca_file    = "/run/secrets/exporter.crt"
}
