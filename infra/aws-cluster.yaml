# Ray's cluster launcher on AWS: a small head, and spot CPU and GPU nodes on demand. Push the training image first.
#   ray up infra/aws-cluster.yaml
#   ray dashboard infra/aws-cluster.yaml
#   export RAY_API_SERVER_ADDRESS=http://127.0.0.1:8265
#   ray job submit --working-dir . -- longrein train examples/sweep.yaml --out s3://my-bucket/runs/sweep
cluster_name: longrein
max_workers: 12
idle_timeout_minutes: 5

provider:
  type: aws
  region: us-east-1
  cache_stopped_nodes: false

auth:
  ssh_user: ubuntu

docker:
  image: my-registry/longrein-train
  container_name: longrein
  # The launcher picks NVIDIA's runtime, which shows a container no GPU unless this names them.
  worker_run_options: [--env=NVIDIA_VISIBLE_DEVICES=all]

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0}
    node_config:
      InstanceType: m6i.large
      # Ray's default machine image is older than driver 580, which CUDA 13 needs.
      ImageId: &image resolve:ssm:/aws/service/deeplearning/ami/x86_64/base-oss-nvidia-driver-gpu-ubuntu-24.04/latest/ami-id
      BlockDeviceMappings: &disk [{DeviceName: /dev/sda1, Ebs: {VolumeSize: 150}}]
      # It must be able to start instances, to read that parameter (ssm:GetParameters) and to write to the bucket.
      IamInstanceProfile: {Name: longrein}
  cpu: # For the workers of a trial with shards, and for evaluations.
    min_workers: 0
    max_workers: 8
    resources: {CPU: 16}
    node_config:
      InstanceType: c7a.4xlarge
      ImageId: *image
      BlockDeviceMappings: *disk
      InstanceMarketOptions: {MarketType: spot}
      IamInstanceProfile: {Name: longrein}
  gpu:
    min_workers: 0
    max_workers: 4
    resources: {CPU: 8, GPU: 1}
    node_config:
      InstanceType: g5.2xlarge
      ImageId: *image
      BlockDeviceMappings: *disk
      InstanceMarketOptions: {MarketType: spot}
      IamInstanceProfile: {Name: longrein}

# The image has Ray already; the autoscaler on the head needs boto3.
setup_commands: []
head_setup_commands:
  - pip install --user --constraint /opt/longrein/constraints.txt boto3
