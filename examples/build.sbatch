#!/bin/bash
#SBATCH --job-name=rp2-build
#SBATCH --nodes=20
#SBATCH --ntasks-per-node=64
#SBATCH --mem-per-cpu=2G
#SBATCH --time=12:00:00
#SBATCH --no-kill
#SBATCH --requeue
#SBATCH --open-mode=append
#
# sbatch examples/build.sbatch DEST --source POOL --tokenizer openai-community/gpt2 --tokens 1T
#
# Each task becomes a worker. rp2 calls srun itself, so do not put srun before it.
# With --no-kill, a lost node's work goes to the others. Submit it again to finish what is left.
set -euo pipefail

exec rp2 build "$@" --scheduler slurm
