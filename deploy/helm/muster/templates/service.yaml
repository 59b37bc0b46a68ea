apiVersion: v1
kind: Service
metadata:
  name: {{ include "muster.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "muster.labels" . | nindent 4 }}
spec:
  type: {{ .Values.service.type }}
  ports: [{name: http, port: {{ .Values.service.port }}, targetPort: http}]
  selector:
    {{- include "muster.selector" . | nindent 4 }}
    app.kubernetes.io/component: web
