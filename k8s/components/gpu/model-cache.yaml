# A new engine then reads the weights that the first one downloaded.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: sameseed-models
spec:
  accessModes: [ReadWriteMany] # add a storageClassName if the default class cannot do this
  resources:
    requests:
      storage: 100Gi
