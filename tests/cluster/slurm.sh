#!/bin/sh
# slurm.sh FOLDER COMMAND...: runs COMMAND beside a one-node Slurm of its own.
# Start it in new network, UTS and PID namespaces: there is then only loopback, and the daemons end when this does.
set -eu
folder=$1
shift
ip link set lo up
ip addr add 127.0.0.2/8 dev lo  # Slurm asks for AI_ADDRCONFIG, to which 127.0.0.1 alone is no address
hostname localhost
mkdir "$folder/state" "$folder/spool"
head -c 128 /dev/urandom > "$folder/munge.key"
chmod 600 "$folder/munge.key"
munged --force --key-file "$folder/munge.key" --socket "$folder/munge" --pid-file "$folder/munge.pid" \
    --log-file "$folder/munge.log" --seed-file "$folder/munge.seed" 2> /dev/null

export SLURM_CONF="$folder/slurm.conf"
cat > "$SLURM_CONF" << END
ClusterName=test
SlurmctldHost=localhost
SlurmUser=root
AuthInfo=socket=$folder/munge
StateSaveLocation=$folder/state
SlurmdSpoolDir=$folder/spool
SlurmctldPidFile=$folder/slurmctld.pid
SlurmdPidFile=$folder/slurmd.pid
SlurmctldLogFile=$folder/slurmctld.log
SlurmdLogFile=$folder/slurmd.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SlurmdParameters=config_overrides
NodeName=localhost CPUs=4
PartitionName=all Nodes=localhost Default=YES
END
slurmctld
slurmd
"$@"
