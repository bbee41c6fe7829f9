apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: sameseed-batch
spec:
  entrypoint: "" # each overlay gives the command
  shutdownAfterJobFinishes: true
  ttlSecondsAfterFinished: 120 # time to read the summary
  backoffLimit: 2 # a retry resumes from the bucket. Without --allow-bad-lines, one bad line would cause it.

  rayClusterSpec:
    rayVersion: 2.61.0
    authOptions:
      mode: token
    enableInTreeAutoscaling: true
    autoscalerOptions:
      version: v2
      securityContext: &unprivileged
        allowPrivilegeEscalation: false
        capabilities:
          drop: [ALL]

    # The job's own process runs here. It reads, tokenizes and writes.
    headGroupSpec:
      rayStartParams:
        num-cpus: "0"
      template:
        metadata:
          labels:
            app.kubernetes.io/part-of: sameseed
            app.kubernetes.io/component: batch-head
          annotations:
            cluster-autoscaler.kubernetes.io/safe-to-evict: "false"
        spec:
          enableServiceLinks: false # their SAMESEED_PORT variable would be read as our `port` setting
          securityContext: &not-root
            runAsNonRoot: true
            runAsUser: 1000
            runAsGroup: 1000
            fsGroup: 1000
            fsGroupChangePolicy: OnRootMismatch
            seccompProfile:
              type: RuntimeDefault
          containers:
            - name: ray
              image: sameseed
              securityContext: *unprivileged
              envFrom:
                - &environment
                  configMapRef:
                    name: sameseed-environment
                - secretRef: {name: sameseed-storage, optional: true} # the bucket's credentials
              env: &hub-token
                - name: HF_TOKEN
                  valueFrom:
                    secretKeyRef: {name: sameseed-hub, key: token, optional: true}
              resources:
                requests: {cpu: "2", memory: 6Gi}
                limits: {memory: 6Gi}
              volumeMounts: &mounts
                - {name: models, mountPath: /models}
                - {name: watermark, mountPath: /etc/sameseed/watermark, readOnly: true}
          volumes: &volumes
            - {name: models, emptyDir: {}}
            - name: watermark
              secret: {secretName: sameseed-watermark, optional: true}

    workerGroupSpecs:
      - groupName: engine
        replicas: 0 # so that a rerun with nothing left to do starts no engine pod
        minReplicas: 0
        maxReplicas: 4
        rayStartParams:
          num-cpus: "1" # room for one engine, which uses every core of the pod
        template:
          metadata:
            labels:
              app.kubernetes.io/part-of: sameseed
              app.kubernetes.io/component: batch-engine
          spec:
            enableServiceLinks: false
            automountServiceAccountToken: false
            securityContext: *not-root
            containers:
              - name: ray
                image: sameseed
                securityContext: *unprivileged
                envFrom:
                  - *environment
                env: *hub-token
                resources:
                  requests: {cpu: "2", memory: 6Gi}
                  limits: {cpu: "2", memory: 6Gi} # the engine takes its thread count from this limit
                volumeMounts: *mounts
            volumes: *volumes

  # KubeRay's default submitter pod lacks the label that the NetworkPolicy admits. KubeRay adds the command.
  submitterPodTemplate:
    metadata:
      labels:
        app.kubernetes.io/part-of: sameseed
        app.kubernetes.io/component: batch-submitter
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      securityContext: *not-root
      containers:
        - name: submitter
          image: sameseed
          securityContext: *unprivileged
          resources:
            requests: {cpu: 100m, memory: 512Mi}
            limits: {memory: 512Mi}
