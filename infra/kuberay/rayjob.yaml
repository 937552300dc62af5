# A sweep on spot GPU nodes. A lost worker's trials move to another; a lost head makes KubeRay run the same command
# on a new cluster, which resumes the run. Set the image, the bucket and the Secret.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: longrein-train
spec:
  entrypoint: >-
    longrein train env=HalfCheetah-v5 steps=1e7 seeds=0,1,2,3 resources.gpus=0.5 --out s3://my-bucket/runs/cheetah
  backoffLimit: 10
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    rayVersion: "2.61.0"
    authOptions: {mode: token} # Ray does not start without one. KubeRay makes it, and gives it to every pod.
    enableInTreeAutoscaling: true
    autoscalerOptions: {version: v2}
    headGroupSpec:
      rayStartParams:
        num-cpus: "0" # The head holds the driver and no trials.
      template:
        spec:
          restartPolicy: Never
          containers:
            - name: ray-head
              image: longrein-train
              envFrom:
                - secretRef: {name: longrein-storage} # AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY, AWS_REGION
              resources:
                limits: {cpu: "2", memory: 8Gi}
    workerGroupSpecs:
      - groupName: cpu # For the workers of a trial with more shards than its GPU node has cores.
        replicas: 0
        minReplicas: 0
        maxReplicas: 8
        rayStartParams: {}
        template:
          spec:
            restartPolicy: Never
            containers:
              - name: ray-worker
                image: longrein-train
                envFrom:
                  - secretRef: {name: longrein-storage}
                resources:
                  limits: {cpu: "16", memory: 32Gi}
      - groupName: gpu
        replicas: 0
        minReplicas: 0
        maxReplicas: 2
        rayStartParams: {}
        template:
          spec:
            restartPolicy: Never
            tolerations: # Add your provider's taint for spot nodes.
              - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
            containers:
              - name: ray-worker
                image: longrein-train
                envFrom:
                  - secretRef: {name: longrein-storage}
                resources:
                  limits: {cpu: "8", memory: 16Gi, nvidia.com/gpu: 1}
