#!/bin/bash
# sbatch conf/train.sbatch JOB.toml RUN_FOLDER [--set KEY=VALUE]...
#
# Ask for one task for each worker and shard: these three suit conf/fashion-mlp.toml. `paceline` must be on the PATH,
# and the run folder on storage that all nodes see. Submitted or requeued again, it goes on from the last checkpoint.
#
#SBATCH --job-name=paceline
#SBATCH --nodes=3
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=2
#SBATCH --time=01:00:00
#SBATCH --no-kill
#SBATCH --requeue
#SBATCH --signal=TERM@120
set -euo pipefail

job=${1:?give the job file} out=${2:?give the run folder}
shift 2
resume=()
if [ -d "$out/events" ]; then resume=(--resume); fi

# The first three flags let the survivors live when a task or a node dies. The last keeps the submitting host's
# locked-memory limit away from RDMA.
exec srun --no-kill --kill-on-bad-exit=0 --wait=0 --propagate=NONE --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" \
  paceline train "$job" --out "$out" "${resume[@]}" "$@"
