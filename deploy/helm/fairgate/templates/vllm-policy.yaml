{{- with .Values.networkPolicy.vllm }}
{{- if .enabled }}
{{- if not .podLabels }}
{{- fail "networkPolicy.vllm.podLabels is empty, which would cut off every pod of the namespace" }}
{{- end }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "fairgate.name" $ }}-vllm
  namespace: {{ .namespace | default $.Release.Namespace | quote }}
  labels: {{- include "fairgate.labels" (list $ "gateway") | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{ toJson .podLabels }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{ port: {{ int .port }} }]
      from:
        - namespaceSelector:
            matchLabels: { kubernetes.io/metadata.name: {{ quote $.Release.Namespace }} }
          podSelector:
            matchLabels: {{- include "fairgate.labels" (list $ "gateway") | nindent 14 }}
        {{- range .alsoFrom }}
        - {{ toJson . }}
        {{- end }}
{{- end }}
{{- end }}
