#!/bin/bash
# Trains on one node, and requeues itself before its time limit until the run is done.
#   sbatch infra/slurm.sh experiment.yaml --out /shared/runs/mine
#SBATCH --job-name=longrein
#SBATCH --nodes=1
#SBATCH --cpus-per-task=8
#SBATCH --gpus=1
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
# "B:" signals only this shell, so Ray lives long enough to save.
#SBATCH --signal=B:USR1@120

# The same command resumes the run, so a requeued job needs no other.
longrein train "$@" &
training=$!

save_and_requeue() {
  kill -TERM "$training"
  wait "$training" || scontrol requeue "$SLURM_JOB_ID"
  exit
}
trap save_and_requeue USR1
wait "$training"
