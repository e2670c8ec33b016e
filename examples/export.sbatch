#!/bin/bash
#SBATCH --job-name=rp2-export
#SBATCH --array=0-63
#SBATCH --cpus-per-task=8
#SBATCH --mem-per-cpu=500M
#SBATCH --time=24:00:00
#SBATCH --requeue
#
# sbatch examples/export.sbatch DEST --source MIRROR --languages it --dedupe --filter gopher
#
# Submit the whole array again to finish what is left.
set -euo pipefail

rp2 export "$@" \
    --rank "$((SLURM_ARRAY_TASK_ID - SLURM_ARRAY_TASK_MIN))" \
    --world-size "$SLURM_ARRAY_TASK_COUNT" \
    --workers "$SLURM_CPUS_PER_TASK"
