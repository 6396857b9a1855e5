{{/* Each takes the root and the sidecar's name. */}}

{{- define "fairgate.sidecar" -}}
{{- $root := first . }}
{{- $kind := last . }}
{{- $sidecar := get $root.Values.sidecars $kind }}
{{- $port := include "fairgate.port" $kind -}}
name: {{ $kind }}
{{ include "fairgate.container" $root }}
args:
  - sidecar
  - {{ $kind }}
  - --config=/etc/fairgate/gateway.hcl
{{- if eq $sidecar.mode "container" }}
  - --listen=127.0.0.1:{{ $port }}
# It starts before the gateway, and is stopped after it has drained.
restartPolicy: Always
{{- /* The kubelet cannot reach a pod's loopback. */}}
{{- $call := printf "import http.client as h; c = h.HTTPConnection('127.0.0.1', %s); c.request('GET', '/healthz'); assert c.getresponse().status == 200" $port }}
{{- $probe := dict "command" (list "python" "-c" $call) | toJson }}
startupProbe: { exec: {{ $probe }}, periodSeconds: 2, timeoutSeconds: 5, failureThreshold: 60 }
livenessProbe: { exec: {{ $probe }}, timeoutSeconds: 5, failureThreshold: 6 }
{{- else }}
  - --listen=0.0.0.0:{{ $port }}
  {{- if $sidecar.tlsSecret }}
  - --cert-file=/run/tls/{{ $kind }}/tls.crt
  - --key-file=/run/tls/{{ $kind }}/tls.key
  {{- else }}
  - --insecure
  {{- end }}
ports:
  - { name: http, containerPort: {{ $port }} }
{{- $probe := dict "path" "/healthz" "port" "http" "scheme" (ternary "HTTP" "HTTPS" (empty $sidecar.tlsSecret)) | toJson }}
startupProbe: { httpGet: {{ $probe }}, periodSeconds: 2, timeoutSeconds: 5, failureThreshold: 60 }
readinessProbe: { httpGet: {{ $probe }}, periodSeconds: 5, timeoutSeconds: 5 }
livenessProbe: { httpGet: {{ $probe }}, timeoutSeconds: 5, failureThreshold: 6 }
{{- with $root.Values.drain.delaySeconds }}
lifecycle: { preStop: { sleep: { seconds: {{ int . }} } } }
{{- end }}
{{- end }}
resources: {{ toJson $sidecar.resources }}
volumeMounts:
  - { name: config, mountPath: /etc/fairgate, readOnly: true }
  - { name: tmp, mountPath: /tmp, subPath: {{ $kind }} }
  - { name: {{ $kind }}-token, mountPath: /run/secrets/fairgate, readOnly: true }
  {{- if $sidecar.secret }}
  - { name: {{ $kind }}-secret, mountPath: /run/secrets/{{ $kind }}, readOnly: true }
  {{- end }}
  {{- if $sidecar.tlsSecret }}
  - { name: {{ $kind }}-tls, mountPath: /run/tls/{{ $kind }}, readOnly: true }
  {{- end }}
  {{- if eq $kind "exporter" }}
  - { name: state, mountPath: /var/lib/fairgate/spool, subPath: spool }
  {{- end }}
{{- end }}

{{- define "fairgate.sidecarVolumes" -}}
{{- $root := first . }}
{{- $kind := last . }}
{{- $sidecar := get $root.Values.sidecars $kind -}}
- name: {{ $kind }}-token
  secret:
    secretName: {{ quote $root.Values.secret }}
    items: [{ key: {{ $kind }}.token, path: {{ $kind }}.token }]
{{- with $sidecar.secret }}
- { name: {{ $kind }}-secret, secret: { secretName: {{ quote . }} } }
{{- end }}
{{- with $sidecar.tlsSecret }}
- { name: {{ $kind }}-tls, secret: { secretName: {{ quote . }} } }
{{- end }}
{{- end }}
