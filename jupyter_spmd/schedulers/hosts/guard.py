"""Keeping ranks off a machine that the user has taken for something else."""

from __future__ import annotations

from ...options.request import Request
from ...output.wording import count
from ...protocol.errors import SpmdError
from ...transport.shell import Shell

_MANY_USERS = 8
_SIGNS_OF_A_CLUSTER = f"""\
for name in sbatch srun qsub bsub flux condor_submit oarsub; do
    command -v $name >/dev/null && {{ echo "it has $name"; exit; }}
done
for file in "${{SLURM_CONF-}}" /etc/slurm{{,-llnl}}/slurm.conf /cm/shared/apps/slurm; do
    [ -e "$file" ] && {{ echo "it has $file"; exit; }}
done
case ${{HOSTNAME,,}} in *login* | *submit* | *frontend* | *headnode* | head* | bastion*)
    echo "it is called $HOSTNAME"; exit ;;
esac
users=$(who 2>/dev/null | cut -d' ' -f1 | sort -u | wc -l)
((users < {_MANY_USERS})) || echo "$users users are logged in"
"""
# A container may have the device files of GPUs that it cannot use.
_COUNT_GPUS = """\
if command -v nvidia-smi >/dev/null; then timeout 60 nvidia-smi -L | grep -c ^GPU
elif [ -e /dev/kfd ]; then ls /dev/dri | grep -c ^renderD
else ls /dev | grep -cx 'nvidia[0-9][0-9]*'
fi 2>/dev/null"""
_FOR_A_CLUSTER = ("partition", "account", "qos", "constraint", "sbatch", "srun")


def check(shell: Shell, request: Request) -> None:
    name = shell.transport.name
    if request.nodes > 1 and not request.hosts:
        raise SpmdError(
            f"SLURM is not in use on {name}, so that is one node. Name several as hosts=a,b. "
            "If it is a cluster's login node, load SLURM's module in ~/.bash_profile there."
        )
    if request.scheduler == "none":
        return
    signs, gpus = shell.run_all([_SIGNS_OF_A_CLUSTER, _COUNT_GPUS])
    meant = ", ".join(f"{option}=" for option in _FOR_A_CLUSTER if getattr(request, option))
    anyway = f"To run the ranks on {name} itself all the same, pass scheduler=none."
    if sign := signs.output.strip():
        fix = "use host=" if request.hosts else "load SLURM's module in ~/.bash_profile there"
        raise SpmdError(
            f"Nothing was started: {name} looks like a part of a cluster, as {sign}. "
            f"For a job from sbatch, {fix}. {anyway}"
        )
    if meant:
        raise SpmdError(
            f"Nothing was started: {name} has no sbatch, which {meant} is for. {anyway}"
        )
    if (found := int(gpus.output.strip() or 0)) < request.gpus.count:
        raise SpmdError(
            f"Nothing was started: {name} has no sbatch, and {count(found, 'GPU')} where this "
            f"needs {request.gpus.count}. Ask for fewer gpus=, or check the host's name. {anyway}"
        )
