# A standing cluster for `ray job submit`, which grows from no workers. Reach it with:
#   kubectl port-forward service/longrein-head-svc 8265
#   export RAY_API_SERVER_ADDRESS=http://127.0.0.1:8265
#   export RAY_AUTH_TOKEN=$(kubectl get secret longrein -o jsonpath='{.data.auth_token}' | base64 -d)
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: longrein
spec:
  rayVersion: "2.61.0"
  authOptions: {mode: token} # Ray does not start without one. KubeRay makes it, in a Secret with the cluster's name.
  enableInTreeAutoscaling: true
  autoscalerOptions: {version: v2, idleTimeoutSeconds: 300}
  headGroupSpec:
    rayStartParams: {num-cpus: "0"}
    template:
      spec:
        restartPolicy: Never
        containers:
          - name: ray-head
            image: longrein-train
            env:
              - {name: RAY_JOB_STOP_WAIT_TIME_S, value: "30"} # Time for a last checkpoint. Ray's own is 3 s.
            envFrom:
              - secretRef: {name: longrein-storage}
            resources:
              limits: {cpu: "2", memory: 8Gi}
  workerGroupSpecs:
    - groupName: cpu # For the workers of a trial with shards, and for evaluations.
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
      minReplicas: 0
      maxReplicas: 4
      rayStartParams: {}
      template:
        spec:
          restartPolicy: Never
          tolerations:
            - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
          containers:
            - name: ray-worker
              image: longrein-train
              envFrom:
                - secretRef: {name: longrein-storage}
              resources:
                limits: {cpu: "8", memory: 16Gi, nvidia.com/gpu: 1}
