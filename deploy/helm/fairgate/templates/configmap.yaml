{{- $v := .Values }}
{{- if not (has $v.store (list "sqlite" "postgres")) }}
{{- fail "store is sqlite or postgres" }}
{{- end }}
{{- if and (gt (int $v.replicas) 1) (not (and $v.valkey (eq $v.store "postgres"))) }}
{{- fail "more than one replica needs store: postgres and valkey: true, or each would grant every limit in full" }}
{{- end }}
{{- range $kind, $sidecar := $v.sidecars }}
{{- if not (include "fairgate.port" $kind) }}
{{- fail (printf "sidecars.%s: a sidecar is guardrails, mcp or exporter" $kind) }}
{{- end }}
{{- if not (has $sidecar.mode (list "child" "container" "deployment")) }}
{{- fail (printf "sidecars.%s.mode is child, container or deployment" $kind) }}
{{- end }}
{{- if and $sidecar.tlsSecret (ne $sidecar.mode "deployment") }}
{{- fail (printf "sidecars.%s.tlsSecret is for mode: deployment" $kind) }}
{{- end }}
{{- end }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "fairgate.name" . }}
  labels: {{- include "fairgate.labels" (list . "gateway") | nindent 4 }}
data:
  gateway.hcl: |
    {{- include "fairgate.hcl" . | nindent 4 }}
