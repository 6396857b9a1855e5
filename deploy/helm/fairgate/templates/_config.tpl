{{- define "fairgate.settings" -}}
{{- range $name, $value := . }}
  {{ $name }} = {{ toJson $value }}
{{- end }}
{{- end }}

{{- define "fairgate.hcl" -}}
{{- $name := include "fairgate.name" . -}}
{{- $v := .Values -}}
listen       = "0.0.0.0:8080"
admin_listen = "0.0.0.0:8081"
state_dir    = "/var/lib/fairgate"

master_key_file     = "/run/secrets/fairgate/master.key"
cache_salt_key_file = "/run/secrets/fairgate/cache-salt.key"
metrics_token_file  = "/run/secrets/fairgate/metrics.token"
{{- if $v.tlsSecret }}

tls {
  cert_file = "/run/tls/gateway/tls.crt"
  key_file  = "/run/tls/gateway/tls.key"
}
{{- end }}

store {
  kind = {{ quote $v.store }}
  {{- if eq $v.store "postgres" }}
  dsn_file = "/run/secrets/fairgate/postgres.dsn"
  {{- end }}
  {{- include "fairgate.settings" $v.settings.store }}
}
{{- if $v.valkey }}

valkey {
  url_file = "/run/secrets/fairgate/valkey.url"
  {{- include "fairgate.settings" $v.settings.valkey }}
}
{{- end }}

log {
  {{- include "fairgate.settings" $v.settings.log }}
}

limits {
  {{- if $v.drain.delaySeconds }}
  drain_delay = "{{ int $v.drain.delaySeconds }}s"
  {{- end }}
  drain_timeout = "{{ int $v.drain.timeoutSeconds }}s"
  {{- include "fairgate.settings" $v.settings.limits }}
}
{{- range $kind, $sidecar := $v.sidecars }}
{{- if ne $sidecar.mode "child" }}
{{- $port := include "fairgate.port" $kind }}
{{- $scheme := ternary "https" "http" (not (empty $sidecar.tlsSecret)) }}
{{- $service := printf "%s-%s" $name $kind }}
{{- $urls := list }}
{{- if eq $sidecar.mode "container" }}
{{- $urls = list (printf "http://127.0.0.1:%s" $port) }}
{{- else if eq $kind "exporter" }}
{{- /* By pod: the gateway must know which spool has what. */}}
{{- range until (int $sidecar.replicas) }}
{{- $urls = append $urls (printf "%s://%s-%d.%s.%s.svc:%s" $scheme $service . $service $.Release.Namespace $port) }}
{{- end }}
{{- else }}
{{- $urls = list (printf "%s://%s.%s.svc:%s" $scheme $service $.Release.Namespace $port) }}
{{- end }}

sidecar "{{ $kind }}" {
  urls       = {{ toJson $urls }}
  token_file = "/run/secrets/fairgate/{{ $kind }}.token"
  {{- if $sidecar.tlsSecret }}
  ca_file    = "/run/tls/{{ $kind }}/ca.crt"
  {{- end }}
  {{- if and (eq $kind "guardrails") (or (eq $sidecar.mode "deployment") $v.tlsSecret) }}
  gateway_url = "{{ ternary "https" "http" (not (empty $v.tlsSecret)) }}://{{ $name }}.{{ $.Release.Namespace }}.svc:{{ int $v.service.port }}"
  {{- end }}
}
{{- end }}
{{- end }}

{{ $v.config }}
{{- end }}
