# Copy this, edit it, and give it as --slurm my-site.yaml. docs/slurm.md lists every setting.
partition: gpu
account: null
time: "24:00:00"
nodes: 4 # for training
gpus: 8 # per node
cpus: 8 # per task
array: 16 # tasks that prepare or label
setup: [] # shell lines, such as: module load cuda
sbatch: [] # more options, such as: --qos=long
stages: # changes for one kind of stage: prepare, cluster, label, evaluate, train, measure or report
  cluster: {time: "2:00:00", memory: 32G}
  evaluate: {time: "0:30:00", cpus: 2}
  report: {time: "0:30:00", cpus: 2}
