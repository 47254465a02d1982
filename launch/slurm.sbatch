#!/usr/bin/env bash
# Runs a megatron-rl command with one Slurm task a GPU. Near the time limit it saves and queues itself again.
#
#   sbatch --nodes=2 --ntasks-per-node=8 --gpus-per-node=8 --time=4:00:00 \
#       launch/slurm.sbatch train CONFIG [key=value ...]
#
# The other settings are in docs/clusters.md.
#
#SBATCH --job-name=megatron-rl
#SBATCH --output=%x-%j.out
#SBATCH --open-mode=append
#SBATCH --requeue
#SBATCH --signal=B:USR1@600
set -euo pipefail

if (($# == 0)) || [[ -z ${SLURM_JOB_NODELIST:-} ]]; then
    echo "error: usage: sbatch [options] launch/slurm.sbatch train CONFIG [key=value ...]" >&2
    exit 2
fi

# A node's name in Slurm need not resolve, so ask for its address.
first=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
MASTER_ADDR=$(scontrol show node "$first" | sed -n 's/.*NodeAddr=\([^ ]*\).*/\1/p')
export MASTER_ADDR MASTER_PORT=${MASTER_PORT:-$((20000 + SLURM_JOB_ID % 10000))} # Jobs may share a node.
export PYTHONUNBUFFERED=1
unset RANK WORLD_SIZE LOCAL_RANK # If the submitting shell had them, they would outrank Slurm's numbers.

options=(--kill-on-bad-exit=1)
if [[ -n ${SLURM_CPUS_PER_TASK:-} ]]; then
    options+=(--cpus-per-task="$SLURM_CPUS_PER_TASK") # Not every Slurm hands this down to srun.
fi
if [[ -n ${CONTAINER_IMAGE:-} ]]; then
    options+=(--container-image="$CONTAINER_IMAGE" --container-workdir="$PWD")
    options+=(--container-mounts="$PWD:$PWD${CONTAINER_MOUNTS:+,$CONTAINER_MOUNTS}")
fi

# In the background, because bash runs no trap while it waits for a foreground command.
srun "${options[@]}" "${PYTHON:-python}" -m megatron_rl "$@" &
step=$!
out_of_time=false
trap 'out_of_time=true; kill -USR1 "$step" || true' USR1 # srun passes it to every rank.

# A signal cuts `wait` short. The last one returns srun's own status.
while kill -0 "$step" 2>/dev/null; do
    wait "$step" || true
done
status=0
wait "$step" || status=$?

# Only a clean stop is requeued. It has saved at least one more step, so the job can't go round for ever.
if $out_of_time && ((status == 0)); then
    echo "Requeueing job $SLURM_JOB_ID."
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
