# What `hubert probe` runs: no pre-training, and a probe on the model given as --teacher.
probe: {task: asr}
