{{- define "fairgate.name" -}}
{{- $name := ternary .Release.Name (printf "%s-fairgate" .Release.Name) (contains "fairgate" .Release.Name) -}}
{{- $name | trunc 40 | trimSuffix "-" -}}
{{- end }}

{{/* Takes the root and a component. */}}
{{- define "fairgate.labels" -}}
app.kubernetes.io/name: fairgate
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{- define "fairgate.port" -}}
{{ get (dict "guardrails" 9001 "mcp" 9002 "exporter" 9003) . }}
{{- end }}

{{- define "fairgate.pod" -}}
automountServiceAccountToken: false
enableServiceLinks: false
securityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: { type: RuntimeDefault }
{{- range $key := list "imagePullSecrets" "nodeSelector" "tolerations" "affinity" }}
{{- with get $.Values $key }}
{{ $key }}: {{ toJson . }}
{{- end }}
{{- end }}
{{- end }}

{{- define "fairgate.annotations" -}}
checksum/config: {{ include "fairgate.hcl" . | sha256sum | quote }}
{{- with .Values.podAnnotations }}
{{ toYaml . }}
{{- end }}
{{- end }}

{{- define "fairgate.container" -}}
image: "{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}"
imagePullPolicy: {{ .Values.image.pullPolicy }}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: { drop: [ALL] }
{{- end }}

{{- define "fairgate.volumes" -}}
- { name: config, configMap: { name: {{ include "fairgate.name" . }} } }
- { name: tmp, emptyDir: {} }
{{- end }}

{{- define "fairgate.claim" -}}
volumeClaimTemplates:
  - metadata: { name: state }
    spec:
      accessModes: [ReadWriteOnce]
      {{- with .Values.persistence.storageClass }}
      storageClassName: {{ quote . }}
      {{- end }}
      resources: { requests: { storage: {{ quote .Values.persistence.size }} } }
{{- end }}
