#!/bin/bash
# Two nodes with four GPUs each, and a process for every GPU. This script has not run under Slurm.
# The data and the run folder must be on a file system that all nodes share.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --gpus-per-node=4
# Without this a task gets one CPU, for reading its data and for feeding its GPU.
#SBATCH --cpus-per-task=8
#SBATCH --time=04:00:00
# This script gets SIGUSR1 five minutes before the time limit.
#SBATCH --signal=B:USR1@300
# A job that is requeued starts again, and the same command resumes.
#SBATCH --requeue
#SBATCH --open-mode=append

# Slurm requeues a job that is preempted, but not one that reaches its time limit. So before that,
# SIGTERM makes every process stop at one step and save, and this script requeues the job.
is_out_of_time=
trap 'is_out_of_time=1; scancel --signal=TERM "$SLURM_JOB_ID"' USR1

# Some versions of srun do not inherit --cpus-per-task. It runs in the background, because bash
# holds a trap back while a command runs in the foreground.
srun --kill-on-bad-exit --cpus-per-task="$SLURM_CPUS_PER_TASK" \
  oarlock train clicks.parquet --label clicked --out run --detect-cluster &
srun_id=$!
wait "$srun_id"
status=$?

if [ -n "$is_out_of_time" ]; then
  # The trap has ended the first wait early.
  wait "$srun_id" || scontrol requeue "$SLURM_JOB_ID"
else
  exit "$status"
fi
