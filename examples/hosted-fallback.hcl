# A local model that spills over to a hosted one when it is down or full. See docs/providers.md.
#
# To check this file, set ANTHROPIC_API_KEY, and in this folder:
#   mkdir -p -m 700 .fairgate
#   for name in master cache-salt; do openssl rand -hex 32 > .fairgate/$name.key; done
#   fairgate check-config -c hosted-fallback.hcl
#
# No prompt leaves the site until a team's model list names the hosted model. Once it serves:
#   fairgate teams models set robotics qwen claude -c hosted-fallback.hcl
#   fairgate budgets set team robotics 50 --unit usd -c hosted-fallback.hcl

listen              = "127.0.0.1:8080"
master_key_file     = ".fairgate/master.key"
cache_salt_key_file = ".fairgate/cache-salt.key"

org "university" {
  share = 1
  team "robotics" {}
  team "clinic" {}
}

pool "gpus" { capacity = 64 }

model "qwen" {
  upstream_model = "Qwen/Qwen3-32B"
  pool           = "gpus"
  fallbacks      = ["claude"]
  fallback_after = "20s" # of waiting for a slot

  upstream "node-1" { base_url = "http://node-1.cluster.example:8000" }
}

model "claude" {
  upstream_model = "claude-haiku-5-5"

  # Examples: put in the provider's prices.
  cost {
    unit            = "usd"
    input_per_mtok  = 1
    output_per_mtok = 5
  }

  upstream "anthropic" {
    kind     = "anthropic"
    base_url = "https://api.anthropic.com"
    key_file = "env:ANTHROPIC_API_KEY"
  }
}
