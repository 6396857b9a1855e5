# A signed audit log with a copy outside the database, and one team's request log.
# See docs/audit.md.
#
# To check this file, in this folder:
#   mkdir -p -m 700 .fairgate
#   for name in master cache-salt; do openssl rand -hex 32 > .fairgate/$name.key; done
#   fairgate audit keygen -o .fairgate/audit.key > audit.pub
#   fairgate check-config -c audit-export.hcl
#
# Whoever has audit.pub and can read the export can verify it, with no gateway:
#   fairgate audit verify --export archive --public-key audit.pub

listen              = "127.0.0.1:8080"
master_key_file     = ".fairgate/master.key"
cache_salt_key_file = ".fairgate/cache-salt.key"

org "university" {
  team "robotics" {}
}

model "qwen" {
  upstream_model = "Qwen/Qwen3-32B"

  upstream "node-1" { base_url = "http://node-1.cluster.example:8000" }
}

audit {
  signing_key_file = ".fairgate/audit.key"
  anchor           = "archive"
}

# A folder does not stop its owner from rewriting it. In earnest, use S3 with Object Lock.
export "archive" {
  kind = "file"
  path = "archive"
}

# Who called which model at what cost; no prompts or answers.
logging "robotics" {
  teams       = ["robotics"]
  destination = "archive"
}
