{{- if not (or .Values.logs.s3 .Values.logs.existingClaim) }}
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: {{ include "muster.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "muster.labels" . | nindent 4 }}
  annotations:
    # The database outlives the release, and refers to these logs.
    helm.sh/resource-policy: keep
spec:
  accessModes: [{{ .Values.logs.accessMode }}]
  {{- with .Values.logs.storageClass }}
  storageClassName: {{ quote . }}
  {{- end }}
  resources:
    requests: {storage: {{ .Values.logs.size }}}
{{- end }}
