apiVersion: ray.io/v1
kind: RayService
metadata:
  name: sameseed
spec:
  serveConfigV2: "" # each overlay fills this from configs/
  rayClusterDeletionDelaySeconds: 660 # time for the old cluster to finish its streams after an upgrade

  # Every Ray node with a replica runs a proxy. Naming the target port leaves only the ingress pods as
  # endpoints, so the loss of an engine's pod cuts no connection. The head must declare no port named
  # `serve`, or KubeRay puts that in place of this one.
  excludeHeadPodFromServeSvc: true
  serveService:
    metadata:
      name: sameseed
    spec:
      ports:
        - {name: serve, port: 8000, targetPort: api}

  rayClusterConfig:
    rayVersion: 2.61.0
    authOptions:
      mode: token
    enableInTreeAutoscaling: true
    autoscalerOptions:
      version: v2
      idleTimeoutSeconds: 60
      securityContext: &unprivileged
        allowPrivilegeEscalation: false
        capabilities:
          drop: [ALL]

    headGroupSpec:
      rayStartParams:
        num-cpus: "0"
      template:
        metadata:
          labels:
            app.kubernetes.io/part-of: sameseed
            app.kubernetes.io/component: head
          annotations:
            cluster-autoscaler.kubernetes.io/safe-to-evict: "false" # losing the head restarts the cluster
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
              envFrom: &environment
                - configMapRef:
                    name: sameseed-environment
              env:
                - &hub-token
                  name: HF_TOKEN
                  valueFrom:
                    secretKeyRef: {name: sameseed-hub, key: token, optional: true}
              ports:
                - {name: gcs-server, containerPort: 6379}
                - {name: dashboard, containerPort: 8265}
                - &metrics {name: metrics, containerPort: 8080}
              resources:
                requests: {cpu: "1", memory: 4Gi}
                limits: {memory: 4Gi}
              volumeMounts:
                - &models-mount {name: models, mountPath: /models}
          volumes:
            - &models {name: models, emptyDir: {}}

    workerGroupSpecs:
      - groupName: engine
        replicas: 2
        minReplicas: 0 # Serve's min_replicas decides
        maxReplicas: 5 # max_replicas, and a spare for updates
        rayStartParams:
          num-cpus: "1" # room for one engine, which uses every core of the pod
        template:
          metadata:
            labels:
              app.kubernetes.io/part-of: sameseed
              app.kubernetes.io/component: engine
          spec:
            enableServiceLinks: false
            automountServiceAccountToken: false
            terminationGracePeriodSeconds: 660
            securityContext: *not-root
            containers:
              - name: ray
                image: sameseed
                securityContext: *unprivileged
                envFrom: *environment
                env:
                  - *hub-token
                ports:
                  - *metrics
                resources:
                  requests: {cpu: "2", memory: 6Gi}
                  limits: {cpu: "2", memory: 6Gi} # the engine takes its thread count from this limit
                volumeMounts: &mounts
                  - *models-mount
                  - {name: watermark, mountPath: /etc/sameseed/watermark, readOnly: true}
            volumes: &volumes
              - *models
              - name: watermark
                secret: {secretName: sameseed-watermark, optional: true}

      - groupName: ingress
        replicas: 2
        minReplicas: 2
        maxReplicas: 8 # twice the most ingresses, since an update starts the new ones beside the old
        rayStartParams:
          num-cpus: "0" # no room for an engine
          resources: '"{\"ingress\": 1, \"bias_cache\": 1}"'
        template:
          metadata:
            labels:
              app.kubernetes.io/part-of: sameseed
              app.kubernetes.io/component: ingress
          spec:
            enableServiceLinks: false
            automountServiceAccountToken: false
            terminationGracePeriodSeconds: 660
            securityContext: *not-root
            topologySpreadConstraints:
              - topologyKey: kubernetes.io/hostname
                maxSkew: 1
                whenUnsatisfiable: ScheduleAnyway
                labelSelector:
                  matchLabels:
                    app.kubernetes.io/part-of: sameseed
                    app.kubernetes.io/component: ingress
            containers:
              - name: ray
                image: sameseed
                securityContext: *unprivileged
                envFrom: *environment
                env:
                  - *hub-token
                  - name: SAMESEED_API_KEY # required, so that a missing Secret cannot leave the API open
                    valueFrom:
                      secretKeyRef: {name: sameseed-api, key: keys}
                ports:
                  - {name: api, containerPort: 8000}
                  - *metrics
                resources:
                  requests: {cpu: "1", memory: 3Gi}
                  limits: {memory: 3Gi}
                volumeMounts: *mounts
            volumes: *volumes
