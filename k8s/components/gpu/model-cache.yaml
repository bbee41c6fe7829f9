# One model cache for all pods, so that only the first engine downloads the weights.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: sameseed-models
spec:
  accessModes: [ReadWriteMany] # add a storageClassName if the default class cannot do this
  resources:
    requests:
      storage: 100Gi
