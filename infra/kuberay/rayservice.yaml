# Serves the best trial of a run, and follows it as it trains. Set the image, the bucket and the Secrets.
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: longrein-serve
spec:
  serveConfigV2: |
    applications:
      - name: longrein
        import_path: longrein:serve_app
        args:
          policies: {cheetah: s3://my-bucket/runs/cheetah}
          replicas: 2
          watch: true
  rayClusterConfig:
    rayVersion: "2.61.0"
    headGroupSpec:
      rayStartParams: {}
      template:
        spec:
          containers:
            - name: ray-head
              image: longrein-serve
              ports:
                - {name: serve, containerPort: 8000}
              envFrom:
                - secretRef: {name: longrein-storage}
                - secretRef: {name: longrein-token} # LONGREIN_TOKEN
              resources:
                limits: {cpu: "4", memory: 4Gi}
