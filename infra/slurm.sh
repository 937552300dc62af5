#!/bin/bash
# Trains on one node or several, and requeues itself before its time limit until the run is done.
#   sbatch infra/slurm.sh experiment.yaml --out /shared/runs/mine
#   sbatch --nodes=4 infra/slurm.sh sweep.yaml --out /shared/runs/sweep
# One trial on several nodes, which need no GPU for its workers:
#   sbatch --nodes=4 --gpus-per-node=0 infra/slurm.sh experiment.yaml shards=32 --out /shared/runs/wide
#SBATCH --job-name=longrein
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=8
#SBATCH --gpus-per-node=1
#SBATCH --mem=16G
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
# "B:" signals only this shell, so Ray lives long enough to save.
#SBATCH --signal=B:USR1@120

# One Ray over the job's nodes, with its head on this one. Other jobs may share them, so no port or folder is fixed.
start_ray() {
  local port node
  port=$(free_port)
  RAY_AUTH_TOKEN=$(python -c 'import secrets; print(secrets.token_hex())')
  export RAY_AUTH_MODE=token RAY_AUTH_TOKEN RAY_ADDRESS=$HOSTNAME:$port
  node=(--block --disable-usage-stats --num-cpus="$SLURM_CPUS_PER_TASK" --num-gpus="${SLURM_GPUS_ON_NODE:-0}"
    --object-store-memory=1000000000 --dashboard-agent-listen-port=0 --min-worker-port=0 --max-worker-port=0)

  ray start --head --port="$port" --dashboard-port="$(free_port)" --ray-client-server-port="$(free_port)" \
    --include-dashboard=false --temp-dir="${RAY_TMPDIR:-/tmp}/ray-$SLURM_JOB_ID" "${node[@]}" >/dev/null &
  services=$!
  wait_for_nodes 1
  local workers=$((SLURM_JOB_NUM_NODES - 1))
  srun --nodes=$workers --ntasks=$workers --cpus-per-task="$SLURM_CPUS_PER_TASK" --exclude="$SLURMD_NODENAME" \
    --export=ALL --kill-on-bad-exit ray start --address="$RAY_ADDRESS" "${node[@]}" >/dev/null &
  services+=" $!"
  # Trials are sized for the nodes that are up when training starts.
  wait_for_nodes "$SLURM_JOB_NUM_NODES"
}

free_port() {
  python -c 'import socket; print(socket.create_server(("", 0)).getsockname()[1])'
}

wait_for_nodes() {
  local check="import ray, time; ray.init()
while len(ray.nodes()) < $1: time.sleep(1)"
  until timeout 60 python -c "$check" &>/dev/null; do
    for service in $services; do
      kill -0 "$service" 2>/dev/null || { echo "Ray did not start." >&2; exit 1; }
    done
    sleep 2
  done
}

save_and_requeue() {
  [[ $training ]] && kill -TERM "$training" && wait "$training" && exit # It was done anyway.
  scontrol requeue "$SLURM_JOB_ID"
  exit
}

training='' services=''
trap save_and_requeue USR1
trap '[[ $services ]] && kill $services 2>/dev/null; wait' EXIT
if ((SLURM_JOB_NUM_NODES > 1)); then
  start_ray
fi

# The same command resumes the run, so a requeued job needs no other.
longrein train "$@" &
training=$!
wait "$training"
