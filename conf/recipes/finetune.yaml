# What `hubert finetune` runs: no pre-training, and CTC on the model given as --teacher.
finetune: {preset: auto}
