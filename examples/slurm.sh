#!/bin/bash
# Two nodes with four GPUs each, and a process for every GPU. This script has not been run.
# The data and the run folder must be on a file system that all nodes share.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --gpus-per-node=4
#SBATCH --time=04:00:00
# SIGTERM two minutes before the time limit makes every process stop at one step and save.
#SBATCH --signal=TERM@120
# A preempted job starts again, and the same command resumes.
#SBATCH --requeue

srun --kill-on-bad-exit oarlock train clicks.parquet --label clicked --out run --detect-cluster
