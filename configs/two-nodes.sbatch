#!/bin/bash
#SBATCH --job-name=mmrl
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --gres=gpu:8
#SBATCH --cpus-per-task=8
#SBATCH --time=24:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
# The warning must leave time to finish a rollout and to save.
#SBATCH --signal=SIGUSR1@900

# Submit this from a folder that both nodes see, with mmrl on the PATH. Further words go to mmrl.
# A job that is pre-empted, requeued or submitted again goes on from its last checkpoint, in the same run folder.
# A rank that dies must end the job, or the others would wait for it until their timeout.
srun --kill-on-bad-exit=1 mmrl fit --config two-nodes --ckpt_path last "$@"
