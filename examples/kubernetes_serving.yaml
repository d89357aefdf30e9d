# Two replicas of `oarlock serve`. This manifest has not been run.
# Build the Dockerfile's image, and export to clicks/1, clicks/2, ... on a claim named "models". Then:
#   kubectl create secret generic clicks --from-literal=token="$(openssl rand -hex 32)"
apiVersion: v1
kind: Service
metadata:
  name: clicks
spec:
  selector:
    app: clicks
  ports:
    - name: http
      port: 8501
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: clicks
spec:
  replicas: 2
  strategy:
    rollingUpdate:
      maxUnavailable: 0
  selector:
    matchLabels:
      app: clicks
  template:
    metadata:
      labels:
        app: clicks
    spec:
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 30
      containers:
        - name: serve
          image: your-image
          args: [/models/clicks]
          ports:
            - name: http
              containerPort: 8501
          env:
            - name: OARLOCK_TOKEN
              valueFrom:
                secretKeyRef: {name: clicks, key: token}
          startupProbe: # the server is live before it has loaded a model
            httpGet: {path: /v2/health/live, port: http}
            periodSeconds: 2
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /v2/health/live, port: http}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /v2/health/ready, port: http}
            periodSeconds: 2
            timeoutSeconds: 5
          lifecycle:
            preStop: # the Service stops sending requests here before SIGTERM comes
              exec:
                command: [sleep, "5"]
          resources:
            requests:
              cpu: 1
              memory: 1Gi # two versions are loaded while one replaces the other
          securityContext:
            runAsNonRoot: true
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities:
              drop: [ALL]
          volumeMounts:
            - {name: models, mountPath: /models, readOnly: true}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: models
          persistentVolumeClaim: {claimName: models, readOnly: true}
        - name: tmp
          emptyDir: {}
