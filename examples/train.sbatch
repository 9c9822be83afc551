#!/usr/bin/env bash
# Trains on several GPUs under Slurm, and carries on after the time limit or a preemption:
#   sbatch examples/train.sbatch --config=cifar100_incremental --workdir=runs/c100
# The workdir must be on a shared disk or in a bucket, since the first node can change.
#SBATCH --job-name=spma-jax
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=4
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=4
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
# Two minutes before the limit, this reaches the tasks themselves. Sent to srun, it would kill them.
#SBATCH --signal=TERM@120

# Some versions of Slurm do not pass --cpus-per-task on to srun, and each task would get one core.
srun --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" --kill-on-bad-exit=0 \
  spma-jax train --cluster=slurm "$@"
status=$?
# 75 means that the run has saved and stopped. `scancel` ends this script before it gets here.
if [ "$status" -eq 75 ]; then
  scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
