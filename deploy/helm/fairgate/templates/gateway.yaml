{{- $name := include "fairgate.name" . }}
{{- $labels := include "fairgate.labels" (list . "gateway") }}
{{- $v := .Values }}
{{- $scheme := ternary "HTTP" "HTTPS" (empty $v.tlsSecret) }}
# A StatefulSet, so that a journal that a crash left behind is found by the pod's successor.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ $name }}
  labels: {{- $labels | nindent 4 }}
spec:
  replicas: {{ int $v.replicas }}
  serviceName: {{ $name }}-admin
  podManagementPolicy: Parallel
  selector:
    matchLabels: {{- $labels | nindent 6 }}
  template:
    metadata:
      labels: {{- $labels | nindent 8 }}
      annotations: {{- include "fairgate.annotations" . | nindent 8 }}
    spec:
      {{- include "fairgate.pod" . | nindent 6 }}
      terminationGracePeriodSeconds: {{ add $v.drain.delaySeconds $v.drain.timeoutSeconds 50 }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- $labels | nindent 14 }}
      {{- $inPod := list }}
      {{- range $kind, $sidecar := $v.sidecars }}
      {{- if eq $sidecar.mode "container" }}{{ $inPod = append $inPod $kind }}{{ end }}
      {{- end }}
      {{- with $inPod }}
      initContainers:
        {{- range . }}
        - {{ include "fairgate.sidecar" (list $ .) | indent 10 | trim }}
        {{- end }}
      {{- end }}
      containers:
        - name: gateway
          {{- include "fairgate.container" . | nindent 10 }}
          args: [serve, --config=/etc/fairgate/gateway.hcl]
          ports:
            - { name: http, containerPort: 8080 }
            - { name: admin, containerPort: 8081 }
          # Long enough for a migration and for child sidecars.
          startupProbe:
            httpGet: { path: /livez, port: admin, scheme: {{ $scheme }} }
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 210
          livenessProbe:
            httpGet: { path: /livez, port: admin, scheme: {{ $scheme }} }
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: { path: /readyz, port: admin, scheme: {{ $scheme }} }
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 2
          resources: {{ toJson $v.resources }}
          volumeMounts:
            - { name: config, mountPath: /etc/fairgate, readOnly: true }
            - { name: tmp, mountPath: /tmp, subPath: gateway }
            - { name: state, mountPath: /var/lib/fairgate }
            - { name: secret, mountPath: /run/secrets/fairgate, readOnly: true }
            {{- if $v.tlsSecret }}
            - { name: tls, mountPath: /run/tls/gateway, readOnly: true }
            {{- end }}
            {{- range $kind, $sidecar := $v.sidecars }}
            {{- if and $sidecar.secret (eq $sidecar.mode "child") }}
            - { name: {{ $kind }}-secret, mountPath: /run/secrets/{{ $kind }}, readOnly: true }
            {{- else if $sidecar.tlsSecret }}
            - { name: {{ $kind }}-ca, mountPath: /run/tls/{{ $kind }}, readOnly: true }
            {{- end }}
            {{- end }}
      volumes:
        {{- include "fairgate.volumes" . | nindent 8 }}
        - { name: secret, secret: { secretName: {{ quote $v.secret }} } }
        {{- with $v.tlsSecret }}
        - { name: tls, secret: { secretName: {{ quote . }} } }
        {{- end }}
        {{- range $kind, $sidecar := $v.sidecars }}
        {{- if eq $sidecar.mode "container" }}
        {{- include "fairgate.sidecarVolumes" (list $ $kind) | nindent 8 }}
        {{- else if and $sidecar.secret (eq $sidecar.mode "child") }}
        - { name: {{ $kind }}-secret, secret: { secretName: {{ quote $sidecar.secret }} } }
        {{- else if $sidecar.tlsSecret }}
        - name: {{ $kind }}-ca
          secret:
            secretName: {{ quote $sidecar.tlsSecret }}
            items: [{ key: ca.crt, path: ca.crt }]
        {{- end }}
        {{- end }}
  {{- include "fairgate.claim" . | nindent 2 }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  labels: {{- $labels | nindent 4 }}
  annotations: {{ toJson $v.service.annotations }}
spec:
  type: {{ $v.service.type }}
  selector: {{- $labels | nindent 4 }}
  ports:
    - { name: http, port: {{ int $v.service.port }}, targetPort: http }
---
# A pod that is not ready must still be scraped and administered.
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}-admin
  labels: {{- $labels | nindent 4 }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {{- $labels | nindent 4 }}
  ports:
    - { name: admin, port: 8081, targetPort: admin }
{{- if gt (int $v.replicas) 1 }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ $name }}
  labels: {{- $labels | nindent 4 }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {{- $labels | nindent 6 }}
{{- end }}
