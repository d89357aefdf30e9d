# Two pods with one GPU each. This manifest has not been run.
# Build an image with Oarlock and jax[cuda], and make a ReadWriteMany claim named "shared".
apiVersion: v1
kind: Service
metadata:
  name: oarlock
spec:
  clusterIP: None # gives each pod a name
  publishNotReadyAddresses: true
  selector:
    job-name: oarlock
---
apiVersion: batch/v1
kind: Job
metadata:
  name: oarlock
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  backoffLimit: 8 # a lost pod ends the other too; both start again, and resume
  podReplacementPolicy: Failed # a new pod must not join while the old one still saves
  podFailurePolicy:
    rules:
      - action: Ignore # an eviction is no failure
        onPodConditions:
          - type: DisruptionTarget
      - action: Ignore # nor is the exit of the other pod, which saves and stops with it
        onExitCodes:
          operator: In
          values: [143]
  template:
    spec:
      subdomain: oarlock
      restartPolicy: Never
      terminationGracePeriodSeconds: 120 # time to save after SIGTERM
      containers:
        - name: train
          image: your-image
          command: [oarlock, train, /shared/clicks.parquet, --label=clicked, --out=/shared/run]
          args: [--processes=2, --rank=$(RANK), --coordinator=oarlock-0.oarlock:7000]
          env:
            - name: RANK
              valueFrom:
                fieldRef:
                  fieldPath: metadata.annotations['batch.kubernetes.io/job-completion-index']
          resources:
            limits:
              nvidia.com/gpu: 1
          volumeMounts:
            - name: shared
              mountPath: /shared
      volumes:
        - name: shared
          persistentVolumeClaim:
            claimName: shared
