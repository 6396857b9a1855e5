# Two institutions share one pool of GPUs. docs/configuration.md explains every setting.
#
# To check this file, in this folder:
#   mkdir -p -m 700 .fairgate
#   for name in master cache-salt vllm; do openssl rand -hex 32 > .fairgate/$name.key; done
#   fairgate check-config

listen = "127.0.0.1:8080"

master_key_file     = ".fairgate/master.key"
cache_salt_key_file = ".fairgate/cache-salt.key"

# The university paid for 13 of the 16 GPUs, so 208 of the pool's 256 slots are its own.
org "university" {
  share = 13 / 16
  team "linguistics" {}
  team "robotics" {}
}

org "observatory" {
  share = 3 / 16
  team "sky-survey" {}
}

# Two servers, each started with --max-num-seqs 128 and the flags in docs/vllm.md.
pool "gpus" {
  capacity = 2 * 128
}

model "qwen3-32b" {
  upstream_model = "Qwen/Qwen3-32B"
  pool           = "gpus"
  key_file       = ".fairgate/vllm.key" # the servers' --api-key

  # GPU-hours per million tokens.
  cost {
    input_per_mtok  = 0.015
    output_per_mtok = 0.12
    cached_per_mtok = 0.0015
  }

  upstream "node-1" { base_url = "http://node-1.cluster.example:8000" }
  upstream "node-2" { base_url = "http://node-2.cluster.example:8000" }
}

# A model outside every pool is authenticated and accounted like the others, with no fair share.
model "embeddings" {
  upstream_model = "nomic-embed-text"

  upstream "ollama" {
    kind     = "ollama"
    base_url = "http://cpu-1.cluster.example:11434"
  }
}

# Past usage weighs half as much after three days, when borrowers are ranked.
fairshare {
  half_life = "72h"
}

# Every request of this team must say which project it is for.
policy "attributed" {
  teams   = ["sky-survey"]
  require = ["metadata.project"]
}

# Clients may mark requests with these, in the header X-Fairgate-Tags.
tags {
  allowed = ["teaching", "evaluation"]
}

# The admin API answers this machine and the operators' network only.
routes {
  admin { allow = ["127.0.0.1", "::1", "10.1.0.0/24"] }
}

# Who hears when a budget passes its soft limit.
alerts {
  smtp {
    server = "mail.cluster.example:25"
    from   = "fairgate@cluster.example"
    to     = ["hpc-ops@cluster.example"]
  }
}

limits {
  max_body_bytes       = 8 * 1024 * 1024
  max_request_duration = "30m"
}

# Beside this file:
#   hosted-fallback.hcl   a hosted model that takes over when the pool is down or full
#   guarded-tools.hcl     guardrails and MCP tools, for coding agents
#   audit-export.hcl      a signed and anchored audit log, and request logs
#
# Further blocks, each with its page in docs/:
#   jwt, sso, scim        access tokens, single sign-on and provisioning (identity.md)
#   store, valkey         PostgreSQL, and several gateways that act as one (replicas.md)
#   cache                 answers to repeated requests (cache.md)
#   tracing               OpenTelemetry (metrics.md)
#   vault                 secrets in Vault (configuration.md)
