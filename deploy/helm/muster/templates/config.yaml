apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "muster.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "muster.labels" . | nindent 4 }}
data:
  clusters.yaml: | {{- include "muster.clusters" . | nindent 4 }}
  {{- if .Values.queues }}
  queues.yaml: | {{- dict "queues" .Values.queues | toYaml | nindent 4 }}
  {{- end }}
