#!/bin/bash
# The paper's ImageNet-128 run on 32 GPUs: sbatch examples/in128.sbatch path/to/imagenet/train
#SBATCH --nodes=4 --ntasks-per-node=8 --gpus-per-node=8 --cpus-per-task=12
#SBATCH --time=24:00:00 --requeue --open-mode=append
# Five minutes before the limit, Slurm signals the ranks themselves, and they save.
#SBATCH --signal=USR1@300

MASTER_ADDR=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
export MASTER_ADDR MASTER_PORT=29500

srun --cpus-per-task="$SLURM_CPUS_PER_TASK" fmengine train --config in128 --data "$1"
status=$?
if [ "$status" -eq 75 ]; then  # stopped and saved
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
