{{- $name := include "muster.name" . }}
{{- if and (hasPrefix "https:" .Values.publicUrl) (not .Values.trustedProxies) }}
{{- fail "publicUrl is https, so set trustedProxies to the addresses of whatever ends TLS." }}
{{- end }}
{{- range $kind := list "web" "worker" "beat" "observe" }}
{{- $own := index $.Values $kind }}
{{- with $ }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}-{{ $kind }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "muster.labels" . | nindent 4 }}
spec:
  replicas: {{ $own.replicas }}
  selector:
    matchLabels:
      {{- include "muster.selector" . | nindent 6 }}
      app.kubernetes.io/component: {{ $kind }}
  template:
    metadata:
      labels:
        {{- include "muster.labels" . | nindent 8 }}
        app.kubernetes.io/component: {{ $kind }}
      annotations:
        # Only `muster init` reads the clusters, so a change has to start new pods.
        checksum/clusters: {{ include "muster.clusters" . | sha256sum | quote }}
        kubectl.kubernetes.io/default-container: {{ $kind }}
        {{- with .Values.podAnnotations }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
    spec:
      serviceAccountName: {{ $name }}
      automountServiceAccountToken: {{ ne $kind "beat" }}
      # They would add variables whose names begin with MUSTER_.
      enableServiceLinks: false
      securityContext: {{- toYaml .Values.podSecurityContext | nindent 8 }}
      {{- range $key := list "imagePullSecrets" "nodeSelector" "tolerations" }}
      {{- with index $.Values $key }}
      {{ $key }}: {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- end }}
      {{- if and (not .Values.logs.s3) (eq .Values.logs.accessMode "ReadWriteOnce") }}
      affinity:
        podAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: kubernetes.io/hostname
              labelSelector:
                matchLabels: {{- include "muster.selector" . | nindent 18 }}
      {{- end }}
      initContainers:
        - name: init
          # Pods' logs are often collected, and a sign-in link must not end up there.
          command: [muster, init, --no-credentials]
          resources: {{- toYaml $own.resources | nindent 12 }}
          {{- include "muster.container" . | nindent 10 }}
      containers:
        - name: {{ $kind }}
          resources: {{- toYaml $own.resources | nindent 12 }}
          {{- include "muster.container" . | nindent 10 }}
          {{- if eq $kind "web" }}
          command: [muster, web, --host, 0.0.0.0, --port, "8470"]
          ports: [{name: http, containerPort: 8470}]
          startupProbe:
            httpGet: {path: /alive, port: http}
            periodSeconds: 2
            failureThreshold: 60
          readinessProbe:
            httpGet: {path: /alive, port: http}
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /alive, port: http}
            timeoutSeconds: 5
            failureThreshold: 6
          {{- else }}
          command: [muster, {{ $kind }}]
          {{- end }}
      volumes:
        - name: config
          configMap: {name: {{ $name }}}
        - name: data
          {{- if .Values.logs.s3 }}
          emptyDir: {}
          {{- else }}
          persistentVolumeClaim: {claimName: {{ .Values.logs.existingClaim | default $name }}}
          {{- end }}
        - name: tmp
          emptyDir: {}
        {{- with .Values.volumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
{{- end }}
{{- end }}
